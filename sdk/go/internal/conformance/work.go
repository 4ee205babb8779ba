package main

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	weirgate "weirgate.invalid/sdk/go"
)

func work(ctx context.Context, client *weirgate.Client, order order) (object, error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var handlers handlers
	go handlers.passOnReplies(stop)
	if !order.Drain {
		return object{}, client.Work(ctx, groupOf(order), order.Concurrency, handlers.handle)
	}
	drained, err := client.Drain(ctx, groupOf(order), order.Concurrency, handlers.handle)
	counts := object{"held": drained.Held, "dead": drained.DeadLetters}
	if err != nil {
		counts["lost"] = drained.Lost
	}
	return counts, err
}

func groupOf(order order) weirgate.Group {
	group := weirgate.Group{
		Stream: order.Stream, Name: order.Group, From: order.From, Order: order.Order, OnFailure: order.OnFailure,
		Lease:   time.Duration(order.LeaseMs) * time.Millisecond,
		Timeout: time.Duration(order.TimeoutMs) * time.Millisecond,
	}
	if order.Attempts != nil {
		group.Attempts = cmp.Or(*order.Attempts, weirgate.UnlimitedAttempts)
	}
	if order.BackoffMs != nil {
		group.Backoff = cmp.Or(*duration(order.BackoffMs), time.Nanosecond)
	}
	return group
}

type handlers struct {
	lastID  atomic.Int64
	waiting sync.Map // By id, the channel for each one's reply.
}

func (h *handlers) passOnReplies(stop func()) {
	for {
		var reply reply
		if input.Decode(&reply) != nil {
			stop()
			return
		}
		if reply.Stop {
			stop()
		} else if waiter, ok := h.waiting.LoadAndDelete(reply.ID); ok {
			waiter.(chan verdict) <- verdict(reply)
		}
	}
}

func (h *handlers) handle(ctx context.Context, record weirgate.Record) error {
	id, given := int(h.lastID.Add(1)), make(chan verdict, 1)
	h.waiting.Store(id, given)
	write(object{"start": id, "record": describe(record)})
	select {
	case verdict := <-given:
		return verdict.give()
	case <-ctx.Done():
		write(object{"cancelled": id})
		return ctx.Err()
	}
}

type verdict reply

func (v verdict) give() error {
	cause := errors.New(v.Error)
	switch {
	case v.Verdict == "ack":
		return nil
	case v.Verdict == "retry" && v.DelayMs != nil:
		return weirgate.RetryAfter(*duration(v.DelayMs), cause)
	case v.Verdict == "retry":
		return cause
	case v.Verdict == "reject":
		return weirgate.Reject(cause)
	case v.Verdict == "hold":
		return weirgate.Hold(cause)
	default:
		panic(cause)
	}
}
