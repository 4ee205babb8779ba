package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	heldKey = "held-key"
	quiet   = 3 * time.Second
)

// holdKey finds how far the other keys get, while no record of one key can be finished.
// Held records are left without an ack. That loses none, as by default they are redelivered without limit.
func holdKey(ctx context.Context, js jetstream.JetStream, asked request) (_ answer, err error) {
	config := jetstream.ConsumerConfig{Durable: asked.Group, AckPolicy: jetstream.AckExplicitPolicy, MaxAckPending: asked.Pending}
	consumer, err := js.CreateConsumer(ctx, asked.Stream, config)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, js.DeleteConsumer(ctx, asked.Stream, asked.Group)) }()
	messages, err := consumer.Messages()
	if err != nil {
		return nil, err
	}
	defer messages.Stop()

	others := newTally(2 * asked.Records)
	for others.records < asked.Records {
		wait := patience
		if others.records >= asked.Pending-1 && asked.Pending > 0 {
			wait = quiet
		}
		message, err := messages.Next(jetstream.NextMaxWait(wait))
		if errors.Is(err, nats.ErrTimeout) {
			break
		} else if err != nil {
			return nil, err
		}
		if bytes.HasPrefix(message.Data(), []byte(heldKey)) {
			continue
		}
		metadata, err := message.Metadata()
		if err != nil {
			return nil, err
		}
		others.add(metadata.Sequence.Stream)
		if err := message.Ack(); err != nil {
			return nil, err
		}
	}

	info, err := consumer.Info(ctx)
	if err != nil {
		return nil, err
	}
	why := fmt.Sprintf("nothing, but it keeps %d held records pending, and delivers each again every %v", info.NumAckPending, info.Config.AckWait)
	if others.records < asked.Records {
		if info.NumAckPending != asked.Pending {
			return nil, fmt.Errorf("it stopped after %d others, with %d acks pending", others.records, info.NumAckPending)
		}
		why = fmt.Sprintf("MaxAckPending: %d held records", asked.Pending)
	}
	return answer{"others": others.records, "why": why}, nil
}
