package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

// Four times what `nats bench js consume` pulls. Larger pulls are no faster.
const pullSize = 2000

func work(ctx context.Context, js jetstream.JetStream, asked request) (_ answer, err error) {
	consumer, err := js.CreateConsumer(ctx, asked.Stream, jetstream.ConsumerConfig{
		Durable:   asked.Group,
		AckPolicy: jetstream.AckExplicitPolicy,
		// No limit, so that delivery never waits for acks. The pull size still bounds what the client holds.
		MaxAckPending: -1,
	})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, js.DeleteConsumer(ctx, asked.Stream, asked.Group)) }()
	if waiting := consumer.CachedInfo().NumPending; waiting != uint64(asked.Records) {
		return nil, fmt.Errorf("the stream has %d records, not %d", waiting, asked.Records)
	}

	handled, ended := newTally(asked.Records), make(chan error, 1)
	end := func(err error) {
		select {
		case ended <- err:
		default:
		}
	}
	handle := func(message jetstream.Msg) {
		metadata, err := message.Metadata()
		if err == nil {
			handled.add(metadata.Sequence.Stream)
			err = message.Ack()
		}
		if err != nil || handled.records == asked.Records {
			end(err)
		}
	}
	started := time.Now()
	consuming, err := consumer.Consume(handle, jetstream.PullMaxMessages(pullSize),
		jetstream.ConsumeErrHandler(func(_ jetstream.ConsumeContext, err error) { end(err) }))
	if err != nil {
		return nil, err
	}
	defer consuming.Stop()
	if err := <-ended; err != nil {
		return nil, err
	}
	if err := awaitAckFloor(ctx, consumer, uint64(asked.Records)); err != nil {
		return nil, err
	}
	return answer{"seconds": time.Since(started).Seconds(), "records": handled.records, "sum": handled.sum}, nil
}

// An ack gets no reply, so only the ack floor shows that the server has processed them all.
func awaitAckFloor(ctx context.Context, consumer jetstream.Consumer, sequence uint64) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		info, err := consumer.Info(ctx)
		if err != nil || info.AckFloor.Stream >= sequence {
			return err
		}
		time.Sleep(time.Millisecond)
	}
}
