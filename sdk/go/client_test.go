package weirgate_test

import (
	"context"
	"errors"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	weirgate "weirgate.invalid/sdk/go"
)

func TestBadAddressesAreRefused(t *testing.T) {
	for _, servers := range []string{"a b", "ftp://db", "http://db:99999", "http://db:1/v1", "db:1,", "https://a,http://b"} {
		_, err := weirgate.NewClient(servers)
		failsWith(t, err, weirgate.ErrInvalidArgument)
	}
	for _, file := range []string{filepath.Join(t.TempDir(), "missing"), "README.md"} {
		_, err := weirgate.NewClient("https://127.0.0.1", weirgate.WithTLSCA(file))
		failsWith(t, err, weirgate.ErrInvalidArgument)
	}
}

func TestDeadAndFrozenServersArePassedOver(t *testing.T) {
	dead, frozen, alive := startServer(t), startServer(t), startServer(t)
	dead.kill()
	frozen.freeze()
	client := connect(t, dead.address+", http://"+frozen.address+"/,"+alive.address)
	check(t, client.CreateStream(t.Context(), "s", 1))
	failsWith(t, connect(t, alive.address).CreateStream(t.Context(), "s", 1), weirgate.ErrStreamExists)
}

func TestACallThatMayHaveBeenCarriedOutDiffersFromOneThatWasNot(t *testing.T) {
	server := startServer(t)
	client := server.withKeys("a")
	server.freeze()

	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := client.Produce(ctx, "s", weirgate.NewRecord{})
	failsWith(t, err, weirgate.ErrInterrupted)
	equal(t, errors.Is(err, context.DeadlineExceeded), true)

	// Pings go unanswered, which ends the connection.
	_, err = client.Produce(t.Context(), "s", weirgate.NewRecord{})
	failsWith(t, err, weirgate.ErrInterrupted)

	server.kill()
	_, err = client.Produce(t.Context(), "s", weirgate.NewRecord{})
	failsWith(t, err, weirgate.ErrUnavailable)

	server.start()
	equal(t, len(readAll(t, client, "s", weirgate.SubscribeOptions{})), 1)
}

func TestARecordThatIsTooLargeStopsAllOfItsCall(t *testing.T) {
	client := startServer(t).withKeys("a")
	largest := weirgate.NewRecord{Value: make([]byte, 4<<20)}
	_, err := client.Produce(t.Context(), "s", largest, weirgate.NewRecord{Key: []byte("k"), Value: largest.Value})
	failsWith(t, err, weirgate.ErrTooLarge)
	produced, err := client.Produce(t.Context(), "s", largest, largest)
	check(t, err)
	equal(t, produced.Records, 2)
	if !strings.HasSuffix(produced.Mark, ":0:2") || strings.Contains(produced.Mark, ",") {
		t.Fatalf("the mark is %s", produced.Mark)
	}
}

func TestAProduceThatIsCancelledHalfWayIsPartlyWritten(t *testing.T) {
	client := startServer(t).withKeys("a")
	subscription, err := client.Subscribe(t.Context(), "s", weirgate.SubscribeOptions{From: "end"})
	check(t, err)
	defer subscription.Close()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var produced weirgate.Produced
	ended := make(chan error)
	go func() {
		var err error
		produced, err = client.Produce(ctx, "s", slices.Repeat([]weirgate.NewRecord{{Value: make([]byte, 1<<20)}}, 2000)...)
		ended <- err
	}()
	// Each record is a request, so by the second the first has been answered.
	for record, err := range subscription.Records() {
		check(t, err)
		if record.Offset == 2 {
			break
		}
	}
	cancel()

	err = next(t, ended)
	failsWith(t, err, weirgate.ErrPartlyWritten)
	equal(t, produced.Records > 0, true)
	equal(t, errors.Is(err, context.Canceled), true)
	equal(t, errors.Is(err, weirgate.ErrInterrupted), false)
}

func TestNoGoroutineOutlivesAClientThatHasJustLeftAServer(t *testing.T) {
	first, second := startServer(t), startServer(t)
	client := connect(t, first.address+","+second.address)
	check(t, client.CreateStream(t.Context(), "s", 1))
	first.kill()
	equal(t, true, eventually(func() bool { return client.CreateStream(t.Context(), "s", 1) == nil }))
	hasRouter := func() bool {
		stacks := make([]byte, 1<<20)
		return strings.Contains(string(stacks[:runtime.Stack(stacks, true)]), ".(*router).")
	}
	equal(t, hasRouter(), true)
	check(t, client.Close())
	equal(t, hasRouter(), false)
}
