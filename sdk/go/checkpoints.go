package weirgate

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"sync"
	"time"

	"weirgate.invalid/sdk/go/internal/pb"
)

const (
	setsAtOnce = 64
	// However short a cursor's time to live is, it is looked at no more often than this.
	shortestRenewalPause = 10 * time.Millisecond
)

// checkpoints moves a subscription's cursor in the background, so that reading never waits for a sync. It keeps the
// cursor alive, and never undoes a seek or a delete. A nil one is for a subscription with no cursor, and does nothing.
type checkpoints struct {
	client               *Client
	stream, streamID, id string
	askedTTLMillis       *uint64
	ttl                  time.Duration // This is what the cursor had at the start. Zero is for ever.
	onFailure            func()

	ctx     context.Context
	end     context.CancelFunc
	news    chan struct{}
	saving  chan struct{} // It is full during a save, so that there is one at a time.
	stopped chan struct{}

	mutex   sync.Mutex
	reached map[uint32]uint64 // By partition, this is the position after what is finished.
	saved   map[uint32]savedSet
	jumps   map[uint32]uint64 // By partition, this is where something else has moved the cursor on to.
	failure error             // After this error, which cannot pass, the cursor is not set again.
}

// A savedSet is the last set of one partition that succeeded. It is zero if there has been none.
type savedSet struct {
	position uint64
	lastSeen *uint64   // The server gave this. It is past the position if something else has moved the cursor forward.
	sentAt   time.Time // The cursor's time to live began no sooner.
}

// startCheckpoints takes a subscription's first response, and the time when that was asked for.
func startCheckpoints(ctx context.Context, client *Client, request *pb.SubscribeRequest, first *pb.SubscribeResponse, askedAt time.Time, onFailure func()) *checkpoints {
	c := &checkpoints{
		client:         client,
		stream:         request.Stream,
		streamID:       request.StreamId,
		id:             request.Cursor,
		askedTTLMillis: request.CursorTtlMs,
		ttl:            time.Duration(min(first.CursorTtlMs, uint64(math.MaxInt64/time.Millisecond))) * time.Millisecond,
		onFailure:      onFailure,
		news:           make(chan struct{}, 1),
		saving:         make(chan struct{}, 1),
		stopped:        make(chan struct{}),
		reached:        map[uint32]uint64{},
		saved:          map[uint32]savedSet{},
		jumps:          map[uint32]uint64{},
	}
	for _, span := range first.Spans {
		c.reached[span.Partition] = span.Next
		c.saved[span.Partition] = savedSet{position: span.Next, lastSeen: new(span.Next), sentAt: askedAt}
	}
	c.ctx, c.end = context.WithCancel(context.WithoutCancel(ctx))
	go c.follow()
	return c
}

func (c *checkpoints) follow() {
	defer close(c.stopped)
	var ticks <-chan time.Time
	if c.ttl > 0 {
		ticks = time.Tick(max(c.ttl/12, shortestRenewalPause))
	}
	for {
		select {
		case <-c.ctx.Done():
			return
		case <-c.news:
		case <-ticks:
		}
		if c.save(c.ctx, c.ttl > 0) != nil {
			return
		}
	}
}

func (c *checkpoints) reach(partition uint32, position uint64) {
	if c == nil {
		return
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.reached[partition] = position
	signal(c.news)
}

// takeJumps gives the positions that a seek has moved the cursor forward to, since it was last called.
func (c *checkpoints) takeJumps() map[uint32]uint64 {
	if c == nil {
		return nil
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	jumps := c.jumps
	c.jumps = map[uint32]uint64{}
	return jumps
}

// failed gives the error that has ended the saves, if one has.
func (c *checkpoints) failed() error {
	if c == nil {
		return nil
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.failure
}

func (c *checkpoints) fail(err error) {
	c.mutex.Lock()
	c.failure = err
	c.mutex.Unlock()
	c.onFailure()
}

// flush waits until all that is finished is durable.
func (c *checkpoints) flush() error {
	if c == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(c.ctx), confirmTimeout)
	defer cancel()
	err := c.save(ctx, false)
	if err != nil && contextError(ctx) != nil {
		return errorf(ErrInterrupted, "the server did not confirm the cursor's last position, so some records may come again")
	}
	return err
}

func (c *checkpoints) close() error {
	if c == nil || c.ctx.Err() != nil {
		return nil
	}
	c.end()
	<-c.stopped
	return c.flush()
}

// save sets each partition that is due, and waits out the errors that may pass.
func (c *checkpoints) save(ctx context.Context, renews bool) error {
	select {
	case c.saving <- struct{}{}:
		defer func() { <-c.saving }()
	case <-ctx.Done():
		return contextError(ctx)
	}
	if failure := c.failed(); failure != nil {
		return failure
	}
	var backoff backoff
	for {
		err := c.setAll(ctx, c.due(renews))
		if err == nil || contextError(ctx) != nil {
			return err
		}
		if !mayPass(err) {
			c.fail(err)
			return err
		}
		if err := backoff.waitOut(ctx, err); err != nil {
			return err
		}
	}
}

// due gives the positions that are not durable. With renews, it adds those that are a third of the way to expiring.
func (c *checkpoints) due(renews bool) map[uint32]uint64 {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	due := map[uint32]uint64{}
	for partition, position := range c.reached {
		saved := c.saved[partition]
		if saved.position != position || renews && time.Since(saved.sentAt) >= c.ttl/3 {
			due[partition] = position
		}
	}
	return due
}

// setAll gives an error that cannot pass, if there is one, before any that may.
func (c *checkpoints) setAll(ctx context.Context, positions map[uint32]uint64) error {
	var worst error
	var sets sync.WaitGroup
	turns := make(chan struct{}, setsAtOnce)
	for partition, position := range positions {
		turns <- struct{}{}
		sets.Go(func() {
			err := c.setOrMakeAgain(ctx, partition, position)
			<-turns
			c.mutex.Lock()
			defer c.mutex.Unlock()
			if err != nil && (worst == nil || mayPass(worst)) {
				worst = err
			}
		})
	}
	sets.Wait()
	return worst
}

// setOrMakeAgain makes a cursor again only if it has expired. One that is missing before its time to live has passed was
// deleted, and must stay so.
func (c *checkpoints) setOrMakeAgain(ctx context.Context, partition uint32, position uint64) error {
	c.mutex.Lock()
	saved := c.saved[partition]
	c.mutex.Unlock()
	setErr := c.set(ctx, partition, position, saved.lastSeen)
	if !errors.Is(setErr, ErrCursorMoved) || c.ttl == 0 || time.Since(saved.sentAt) < c.ttl {
		return setErr
	}
	_, exists, err := c.client.GetCursor(ctx, Cursor{Stream: c.stream, ID: c.id, Partition: new(int(partition))})
	if err != nil {
		return err
	}
	if exists {
		return setErr
	}
	if err := c.set(ctx, partition, position, nil); err != nil {
		return err
	}
	slog.WarnContext(ctx, "weirgate: the cursor expired while it could not be set, and was made again", "stream", c.stream, "cursor", c.id, "partition", partition)
	return nil
}

func (c *checkpoints) set(ctx context.Context, partition uint32, position uint64, lastSeen *uint64) error {
	request := &pb.SetCursorRequest{
		Stream: c.stream, StreamId: c.streamID, Id: c.id, TtlMs: c.askedTTLMillis,
		Partition: &partition, Offset: int64(position), LastSeen: lastSeen,
	}
	if request.TtlMs == nil && lastSeen == nil && c.ttl > 0 {
		// This set may make the cursor, which would otherwise live for ever.
		request.TtlMs = new(uint64(c.ttl.Milliseconds()))
	}
	sentAt := time.Now()
	cursor := &pb.Cursor{}
	if err := c.client.ask(ctx, "Cursors/SetCursor", request, cursor); err != nil {
		return err
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.saved[partition] = savedSet{position: position, lastSeen: new(uint64(cursor.Offset)), sentAt: sentAt}
	if cursor.Offset > request.Offset {
		c.jumps[partition] = uint64(cursor.Offset)
	}
	return nil
}
