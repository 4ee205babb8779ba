package weirgate

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"sync"

	"weirgate.invalid/sdk/go/internal/pb"
)

const setsAtOnce = 64

// checkpoints moves a subscription's cursor in the background, so that reading never waits for a sync.
// A nil one is for a subscription with no cursor, and does nothing.
type checkpoints struct {
	client               *Client
	stream, streamID, id string
	ttlMillis            *uint64

	ctx     context.Context
	end     context.CancelFunc
	news    chan struct{}
	stopped chan struct{}

	mutex sync.Mutex
	// By partition, the positions that are finished, and those of them that are not known to be durable.
	reached, unsaved map[uint32]uint64
}

func startCheckpoints(ctx context.Context, client *Client, request *pb.SubscribeRequest, spans map[uint32]*pb.Span) *checkpoints {
	c := &checkpoints{
		client:    client,
		stream:    request.Stream,
		streamID:  request.StreamId,
		id:        request.Cursor,
		ttlMillis: request.CursorTtlMs,
		news:      make(chan struct{}, 1),
		stopped:   make(chan struct{}),
		reached:   map[uint32]uint64{},
		unsaved:   map[uint32]uint64{},
	}
	for partition, span := range spans {
		c.reached[partition] = span.Next
	}
	c.ctx, c.end = context.WithCancel(context.WithoutCancel(ctx))
	go c.follow()
	return c
}

func (c *checkpoints) follow() {
	defer close(c.stopped)
	hasWarned := false
	for {
		select {
		case <-c.ctx.Done():
			return
		case <-c.news:
		}
		err := c.save(c.ctx)
		if err != nil && !hasWarned && c.ctx.Err() == nil {
			slog.WarnContext(c.ctx, "weirgate: the cursor cannot be moved", "stream", c.stream, "cursor", c.id, "error", err)
		}
		hasWarned = err != nil
	}
}

func (c *checkpoints) reach(partition uint32, position uint64) {
	if c == nil {
		return
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.reached[partition], c.unsaved[partition] = position, position
	signal(c.news)
}

// restore makes the cursor again, in case it expired while the server was away.
func (c *checkpoints) restore() {
	if c == nil {
		return
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	maps.Copy(c.unsaved, c.reached)
	signal(c.news)
}

// flush waits until all that is finished is durable.
func (c *checkpoints) flush() error {
	if c == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(c.ctx), confirmTimeout)
	defer cancel()
	err := c.save(ctx)
	if err != nil && contextError(ctx) != nil {
		return errorf(ErrInterrupted, "the server did not confirm the cursor's last position, so some records may come again")
	}
	return err
}

func (c *checkpoints) close() error {
	if c == nil || c.ctx.Err() != nil {
		return nil
	}
	defer func() { c.end(); <-c.stopped }()
	return c.flush()
}

func (c *checkpoints) save(ctx context.Context) error {
	c.mutex.Lock()
	unsaved := maps.Clone(c.unsaved)
	c.mutex.Unlock()

	var firstErr error
	var sets sync.WaitGroup
	turns := make(chan struct{}, setsAtOnce)
	for partition, position := range unsaved {
		turns <- struct{}{}
		sets.Go(func() {
			err := c.set(ctx, partition, position)
			<-turns
			c.mutex.Lock()
			defer c.mutex.Unlock()
			firstErr = cmp.Or(firstErr, err)
			if err == nil && c.unsaved[partition] == position {
				delete(c.unsaved, partition)
			}
		})
	}
	sets.Wait()
	return firstErr
}

// set may repeat its call, since a cursor only moves forward.
func (c *checkpoints) set(ctx context.Context, partition uint32, position uint64) error {
	request := &pb.SetCursorRequest{
		Stream: c.stream, StreamId: c.streamID, Id: c.id, TtlMs: c.ttlMillis, Partition: &partition, Offset: int64(position),
	}
	var backoff backoff
	for {
		if err := c.client.ask(ctx, "Cursors/SetCursor", request, &pb.Cursor{}); !isTransient(err) {
			return err
		}
		if err := backoff.wait(ctx); err != nil {
			return err
		}
	}
}
