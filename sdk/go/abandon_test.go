package weirgate_test

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	weirgate "weirgate.invalid/sdk/go"
)

func TestAHungHandlerKeepsOnlyItsOwnKeyBusyAndItsLateAckIsDropped(t *testing.T) {
	server := startServer(t)
	group := weirgate.Group{Timeout: time.Second, Backoff: time.Millisecond, Attempts: weirgate.UnlimitedAttempts}
	worker := startDrain(t, server.withKeys("a", "a", "b"), group, 1)
	hung := worker.startsFirstAttempt(0)
	worker.startsFirstAttempt(2).verdict <- nil
	next(t, hung.ctx.Done())

	hasFailedAgain := func() bool {
		keys := server.group().TopKeys
		return len(keys) == 1 && keys[0].Attempt >= 2
	}
	equal(t, eventually(hasFailedAgain), true)
	equal(t, server.group().LastError, "the handler gave no answer within the timeout of 1s")
	equal(t, len(worker.started), 0)

	hung.verdict <- nil
	again := next(t, worker.started)
	equal(t, again.Offset, 0)
	again.verdict <- nil
	worker.startsFirstAttempt(1).verdict <- nil
	check(t, next(t, worker.ended))
}

func TestARecordBehindAHungHandlerIsHeldAndNeverSkipped(t *testing.T) {
	server := startServer(t)
	group := weirgate.Group{Timeout: 300 * time.Millisecond, Attempts: 1, OnFailure: weirgate.OnFailureSkip}
	worker := startDrain(t, server.withKeys("a", "a"), group, 1)
	defer close(worker.startsFirstAttempt(0).verdict)
	check(t, next(t, worker.ended))
	equal(t, len(worker.started), 0)
	keys := server.group().TopKeys
	equal(t, len(keys), 1)
	equal(t, strings.Contains(keys[0].Error, "offset 0 of this key still runs"), true)
}

func TestALaterCallStartsNothingBesideAHungHandler(t *testing.T) {
	server := startServer(t)
	client, group := server.withKeys("a"), weirgate.Group{Timeout: 300 * time.Millisecond, Attempts: 1}
	first := startDrain(t, client, group, 1)
	hung := first.startsFirstAttempt(0)
	check(t, next(t, first.ended))

	server.run("group", "retry", "s", "g", "--all")
	second := startDrain(t, client, group, 1)
	check(t, next(t, second.ended))
	equal(t, len(second.started), 0)

	hung.verdict <- nil
	server.run("group", "retry", "s", "g", "--all")
	third := startDrain(t, client, weirgate.Group{}, 1)
	next(t, third.started).verdict <- nil
	check(t, next(t, third.ended))
}

func TestTooManyHungHandlersEndTheWork(t *testing.T) {
	var keys []string
	for number := range 600 {
		keys = append(keys, strconv.Itoa(number))
	}
	client := startServer(t).withKeys(keys...)
	group := weirgate.Group{Stream: "s", Name: "g", Timeout: 100 * time.Millisecond, Attempts: 1}
	_, err := client.Drain(t.Context(), group, 10, func(_ context.Context, record weirgate.Record) error {
		// The successes between them keep the group from taking it for an outage.
		if record.Offset%2 == 1 {
			<-t.Context().Done()
		}
		return nil
	})
	failsWith(t, err, weirgate.ErrLimitReached)
	// Up to all that were running may be abandoned together.
	var count int
	_, err = fmt.Sscanf(err.Error(), "%d handlers still run", &count)
	check(t, err)
	equal(t, count > 110 && count <= 120, true)
}
