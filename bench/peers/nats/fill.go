package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

const (
	keys         = 10_000
	publishBatch = 2000
)

// fill puts each key in front of its value, on one subject, so the server has no index of keys or headers to pay for.
func fill(ctx context.Context, js jetstream.JetStream, asked request) error {
	config := jetstream.StreamConfig{
		Name:     asked.Stream,
		Subjects: []string{asked.Stream},
		Storage:  jetstream.FileStorage,
	}
	if _, err := js.CreateStream(ctx, config); err != nil {
		return err
	}
	value := make([]byte, asked.Bytes)
	rand.Read(value)
	total := asked.Records
	if asked.Held {
		total *= 2
	}
	for first := 0; first < total; first += publishBatch {
		var batch []jetstream.PubAckFuture
		for number := first; number < min(first+publishBatch, total); number++ {
			published, err := js.PublishAsync(asked.Stream, append([]byte(keyOf(number, asked.Held)), value...))
			if err != nil {
				return err
			}
			batch = append(batch, published)
		}
		if err := awaitStored(batch); err != nil {
			return err
		}
	}
	return nil
}

func keyOf(number int, withHeldKey bool) string {
	if withHeldKey {
		if number%2 == 0 {
			return heldKey
		}
		number /= 2
	}
	return fmt.Sprintf("key-%04d", number%keys)
}

func awaitStored(batch []jetstream.PubAckFuture) error {
	timeout := time.After(patience)
	for _, published := range batch {
		select {
		case <-published.Ok():
		case err := <-published.Err():
			return err
		case <-timeout:
			return errors.New("the server did not confirm a message")
		}
	}
	return nil
}
