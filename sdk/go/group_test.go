package weirgate_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	weirgate "weirgate.invalid/sdk/go"
)

// A handling is one call of a handler, which returns only what the test sends it.
type handling struct {
	weirgate.Record
	ctx     context.Context
	verdict chan<- error
}

// A worker is a drain of the stream "s" by the group "g".
type worker struct {
	t       *testing.T
	started chan handling
	ended   chan error
	stop    context.CancelFunc
}

func startDrain(t *testing.T, client *weirgate.Client, group weirgate.Group, concurrency int) worker {
	ctx, stop := context.WithCancel(t.Context())
	w := worker{t, make(chan handling, 100), make(chan error, 1), stop}
	group.Stream, group.Name = "s", "g"
	go func() {
		_, err := client.Drain(ctx, group, concurrency, func(ctx context.Context, record weirgate.Record) error {
			verdict := make(chan error, 1)
			w.started <- handling{record, ctx, verdict}
			return <-verdict
		})
		w.ended <- err
	}()
	return w
}

func (w worker) startsFirstAttempt(offset int64) handling {
	w.t.Helper()
	started := next(w.t, w.started)
	if started.Offset != offset || started.Attempt != 1 {
		w.t.Fatalf("attempt %d of offset %d started, want the first of %d", started.Attempt, started.Offset, offset)
	}
	return started
}

func TestAHandlerIsCancelledWithinItsLeaseAndKeepsItsKeyUntilItReturns(t *testing.T) {
	const lease = 3 * time.Second
	server := startServer(t)
	client := server.withKeys("a", "a")
	worker := startDrain(t, client, weirgate.Group{Lease: lease}, 2)
	late := worker.startsFirstAttempt(0)

	server.freeze()
	frozenAt := time.Now()
	next(t, late.ctx.Done())
	if took := time.Since(frozenAt); took >= lease {
		t.Fatalf("it was cancelled after %v", took)
	}
	// Only the clock ends the seat, after which the server grants the key again.
	time.Sleep(time.Until(frozenAt.Add(lease + 100*time.Millisecond)))
	server.thaw()

	for offset := range int64(3) {
		_, err := client.Produce(t.Context(), "s", weirgate.NewRecord{Key: []byte("b")})
		check(t, err)
		worker.startsFirstAttempt(2 + offset).verdict <- nil
	}
	late.verdict <- nil
	worker.startsFirstAttempt(0).verdict <- nil
	worker.startsFirstAttempt(1).verdict <- nil
	check(t, next(t, worker.ended))
}

func TestAnAckThatAKilledServerNeverReadIsSentAgain(t *testing.T) {
	server := startServer(t)
	worker := startDrain(t, server.withKeys("a", "a"), weirgate.Group{}, 1)
	first := worker.startsFirstAttempt(0)
	server.freeze()
	first.verdict <- nil
	// Nothing shows when the ack has left. If it has not, the test is only weaker.
	time.Sleep(100 * time.Millisecond)
	server.kill()
	server.start()
	worker.startsFirstAttempt(1).verdict <- nil
	check(t, next(t, worker.ended))
}

func TestAStopLetsHandlersFinishForTheirGrace(t *testing.T) {
	client := startServer(t).withKeys("a", "b")
	worker := startDrain(t, client, weirgate.Group{Grace: 2 * time.Second}, 2)
	quick, slow := next(t, worker.started), next(t, worker.started)
	worker.stop()
	check(t, quick.ctx.Err())
	quick.verdict <- nil
	next(t, slow.ctx.Done())
	equal(t, len(worker.ended), 0)
	slow.verdict <- slow.ctx.Err()
	err := next(t, worker.ended)
	failsWith(t, err, weirgate.ErrUnfinished)
	equal(t, errors.Is(err, context.Canceled), true)

	worker = startDrain(t, client, weirgate.Group{}, 2)
	worker.startsFirstAttempt(slow.Offset).verdict <- nil
	check(t, next(t, worker.ended))
}

func TestClosingTheClientEndsItsWork(t *testing.T) {
	client := startServer(t).withKeys("a")
	worker := startDrain(t, client, weirgate.Group{}, 1)
	running := worker.startsFirstAttempt(0)
	check(t, client.Close())
	running.verdict <- nil
	failsWith(t, next(t, worker.ended), weirgate.ErrInterrupted)
}

func TestEveryWayToFailReachesTheDeadLetters(t *testing.T) {
	ways := []struct {
		fail func() error
		want string
	}{
		{func() error { panic("oops") }, "2 the handler panicked: oops"},
		{func() error { runtime.Goexit(); return nil }, "2 the handler ended its goroutine"},
		{func() error { return errors.New("bad \xff") }, "2 bad \uFFFD"},
		{func() error { return errors.New(strings.Repeat("€", 400)) }, "2 " + strings.Repeat("€", 341)},
		{func() error { return weirgate.RetryAfter(-time.Hour, nil) }, "2 the handler gave no cause"},
		{func() error { return fmt.Errorf("billing: %w", weirgate.Reject(errors.New("no"))) }, "1 billing: no"},
	}
	client := startServer(t).withKeys(slices.Repeat([]string{"a"}, len(ways))...)
	group := weirgate.Group{Stream: "s", Name: "g", Attempts: 2, Backoff: time.Millisecond, OnFailure: weirgate.OnFailureDeadLetter}
	drained, err := client.Drain(t.Context(), group, 1, func(_ context.Context, record weirgate.Record) error {
		return ways[record.Offset].fail()
	})
	check(t, err)
	equal(t, drained, weirgate.Drained{DeadLetters: int64(len(ways))})

	letters := readAll(t, client, "s.g.dead", weirgate.SubscribeOptions{})
	equal(t, len(letters), len(ways))
	for i, letter := range letters {
		headers := map[string]string{}
		for _, header := range letter.Headers {
			headers[header.Name] = string(header.Value)
		}
		equal(t, headers["weirgate-attempts"]+" "+headers["weirgate-error"], ways[i].want)
	}
}

func TestBadSettingsAreRefused(t *testing.T) {
	client := startServer(t).withKeys("a")
	ack := func(context.Context, weirgate.Record) error { return nil }
	for _, group := range []weirgate.Group{{Order: "keys"}, {OnFailure: "drop"}, {Attempts: -2}, {Lease: -1}, {Grace: -1}, {Timeout: -1}, {From: "\xff"}} {
		group.Stream, group.Name = "s", "g"
		_, err := client.Drain(t.Context(), group, 1, ack)
		failsWith(t, err, weirgate.ErrInvalidArgument)
	}
	group := weirgate.Group{Stream: "s", Name: "g"}
	failsWith(t, client.Work(t.Context(), group, 0, ack), weirgate.ErrInvalidArgument)
	failsWith(t, client.Work(t.Context(), group, 1, nil), weirgate.ErrInvalidArgument)
}
