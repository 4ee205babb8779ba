package weirgate_test

import (
	"context"
	"errors"
	"log"
	"os"
	"strings"
	"testing"

	weirgate "weirgate.invalid/sdk/go"
)

func readAll(t *testing.T, client *weirgate.Client, stream string, options weirgate.SubscribeOptions) []weirgate.Record {
	t.Helper()
	options.Drain = true
	subscription, err := client.Subscribe(t.Context(), stream, options)
	check(t, err)
	defer subscription.Close()
	var records []weirgate.Record
	for record, err := range subscription.Records() {
		check(t, err)
		records = append(records, record)
	}
	return records
}

func TestARecordAtWhichTheLoopIsLeftComesAgain(t *testing.T) {
	client := startServer(t).withKeys("a", "b", "c", "d")
	options := weirgate.SubscribeOptions{Cursor: "c"}
	subscription, err := client.Subscribe(t.Context(), "s", options)
	check(t, err)
	first := func() int64 {
		for record, err := range subscription.Records() {
			check(t, err)
			return record.Offset
		}
		return -1
	}
	equal(t, first(), 0)
	equal(t, first(), 0)
	subscription.Finish()
	subscription.Finish()
	equal(t, first(), 1)
	check(t, subscription.Close())
	equal(t, readAll(t, client, "s", options)[0].Offset, 1)
}

func TestCloseSavesTheCursorAfterTheContextHasEnded(t *testing.T) {
	client := startServer(t).withKeys("a", "b", "c", "d")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	subscription, err := client.Subscribe(ctx, "s", weirgate.SubscribeOptions{Cursor: "c"})
	check(t, err)
	var record weirgate.Record
	for record, err = range subscription.Records() {
		if record.Offset == 1 {
			cancel()
		}
	}
	equal(t, errors.Is(err, context.Canceled), true)
	check(t, subscription.Close())
	offset, _, err := client.GetCursor(t.Context(), weirgate.Cursor{Stream: "s", ID: "c"})
	check(t, err)
	equal(t, offset, 2)
}

func TestACursorWithATimeToLiveExpires(t *testing.T) {
	client := startServer(t).withKeys("a")
	cursor := weirgate.Cursor{Stream: "s", ID: "c", TTL: 1}
	offset, err := client.SetCursor(t.Context(), cursor, 1)
	check(t, err)
	equal(t, offset, 1)
	equal(t, true, eventually(func() bool {
		_, exists, err := client.GetCursor(t.Context(), cursor)
		check(t, err)
		return !exists
	}))
}

func TestADrainWhoseContextEndsNeverLooksComplete(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	subscription, err := startServer(t).withKeys("a", "b").Subscribe(ctx, "s", weirgate.SubscribeOptions{Drain: true})
	check(t, err)
	defer subscription.Close()
	for _, err = range subscription.Records() {
		cancel()
	}
	equal(t, errors.Is(err, context.Canceled), true)
}

func TestMakingACursorIsLogged(t *testing.T) {
	client := startServer(t).withKeys("a")
	var logged strings.Builder
	log.SetOutput(&logged)
	for range 2 {
		readAll(t, client, "s", weirgate.SubscribeOptions{Cursor: "c"})
	}
	log.SetOutput(os.Stderr)
	equal(t, strings.Count(logged.String(), "INFO weirgate: made cursor c of stream s, which was new or had expired"), 1)
}
