package weirgate

import (
	"context"
	"fmt"
	"io"
	"iter"
	"log/slog"
	"maps"
	"slices"
	"time"

	"weirgate.invalid/sdk/go/internal/pb"
)

// SubscribeOptions says what to read. The zero value follows the whole stream from its start.
type SubscribeOptions struct {
	// From is "start", "end", "end-N", an offset, "@2026-01-31T09:00:00Z", "@-2h" or "kafka-group:NAME".
	From      string
	Partition *int   // Only this partition.
	Key       []byte // Only records with this key.
	Drain     bool   // End after what the stream holds at the start.

	// Cursor names a cursor to go on from, and to move past what is finished. Where it is missing, it is made at From.
	Cursor string
	// With a CursorTTL, the cursor is deleted once it has been neither read from nor set for that long.
	CursorTTL time.Duration
}

// A Subscription reads each partition in order. If the server goes away it waits, and goes on where it was.
// It is for one goroutine; to stop it from another, end its context.
//
// It follows a seek forward. If its cursor is moved back or deleted, its next read and [Subscription.Close] give
// [ErrCursorMoved].
type Subscription struct {
	client  *Client
	ctx     context.Context
	end     context.CancelFunc
	request *pb.SubscribeRequest
	spans   map[uint32]*pb.Span // What is left to receive of each partition.
	call    *call
	backoff backoff

	unfinished  *pb.SubscribeResponse // The last response, less its finished records.
	isInHand    bool                  // Whether the first of those has been yielded.
	checkpoints *checkpoints
}

// Subscribe returns once the position is fixed, so a record that is written after that is not missed.
// The subscription lasts as long as ctx, and must be closed.
func (c *Client) Subscribe(ctx context.Context, stream string, options SubscribeOptions) (*Subscription, error) {
	var args arguments
	request := &pb.SubscribeRequest{
		Stream:      stream,
		From:        options.From,
		Partition:   args.count("Partition", options.Partition),
		Key:         slices.Clone(options.Key),
		Drain:       options.Drain,
		Cursor:      options.Cursor,
		CursorTtlMs: args.lifetime("CursorTTL", options.CursorTTL),
	}
	if args.err != nil {
		return nil, args.err
	}
	s := &Subscription{client: c, request: request, spans: map[uint32]*pb.Span{}}
	s.ctx, s.end = context.WithCancel(ctx)
	askedAt := time.Now()
	first, err := s.open()
	if err != nil {
		s.end()
		return nil, err
	}
	if options.Cursor != "" {
		s.checkpoints = startCheckpoints(ctx, c, request, first, askedAt, s.end)
	}
	return s, nil
}

// Records yields records until a drain ends, or until it has yielded an error.
//
// A record is finished when the loop goes on to the next. One at which the loop is left is not, unless
// [Subscription.Finish] says so: it comes first in the next loop, here or from the same cursor.
// When a drain ends with no error, the cursor is durable.
func (s *Subscription) Records() iter.Seq2[Record, error] {
	return func(yield func(Record, error) bool) {
		for {
			if err := s.fill(); err != nil {
				if err == io.EOF {
					err = s.checkpoints.flush()
				} else if failure := s.checkpoints.failed(); failure != nil {
					// It was this that ended the subscription's context.
					err = failure
				}
				if err != nil {
					yield(Record{}, err)
				}
				return
			}
			s.isInHand = true
			if !yield(decodeRecord(s.request.Stream, s.unfinished.Partition, 1, s.unfinished.Records[0]), nil) {
				return
			}
			s.Finish()
		}
	}
}

// Finish says that the last record that was yielded is finished. Call it before you leave the loop, if it is.
func (s *Subscription) Finish() {
	if !s.isInHand {
		return
	}
	rest := s.unfinished
	position := rest.Records[0].Offset + 1
	s.isInHand, rest.Records = false, rest.Records[1:]
	if len(rest.Records) == 0 {
		position = rest.Next
	}
	s.checkpoints.reach(rest.Partition, position)
}

// Close ends the subscription. It waits until the cursor is durably past all that is finished, even if the
// context has ended, but for no more than ten seconds.
func (s *Subscription) Close() error {
	s.end()
	return s.checkpoints.close()
}

// fill waits until there is an unfinished record. It gives io.EOF at the end of a drain.
func (s *Subscription) fill() error {
	for s.ctx.Err() == nil {
		if len(s.unfinished.GetRecords()) > 0 {
			return nil
		}
		s.followJumps()
		err := s.receive()
		if mayPass(err) {
			err = s.backoff.waitOut(s.ctx, err)
		}
		if err != nil {
			return err
		}
	}
	return contextError(s.ctx)
}

// followJumps goes on from where the cursor is, if a seek has moved it past what has been given.
func (s *Subscription) followJumps() {
	for partition, target := range s.checkpoints.takeJumps() {
		span := s.spans[partition]
		if span.End != nil {
			target = min(target, *span.End)
		}
		if target > span.Next {
			span.Next = target
			s.hangUp()
		}
	}
}

func (s *Subscription) hangUp() {
	if s.call != nil {
		s.call.end()
		s.call = nil
	}
}

func (s *Subscription) receive() error {
	if s.call == nil {
		_, err := s.open()
		return err
	}
	response := &pb.SubscribeResponse{}
	switch err := s.call.receive(response); {
	case err == io.EOF && s.isDrained():
		return io.EOF
	case err != nil:
		s.hangUp()
		if err == io.EOF {
			return endedEarly()
		}
		return err
	}
	s.backoff, s.unfinished = backoff{}, response
	span := &pb.Span{Partition: response.Partition, Next: response.Next}
	if before := s.spans[response.Partition]; before != nil {
		span.End = before.End
	}
	s.spans[response.Partition] = span
	if len(response.Records) == 0 {
		s.checkpoints.reach(response.Partition, response.Next)
	}
	return nil
}

func (s *Subscription) isDrained() bool {
	for _, span := range s.spans {
		if span.Next < span.GetEnd() {
			return false
		}
	}
	return s.request.Drain
}

// open makes the call, and gives its first response.
func (s *Subscription) open() (*pb.SubscribeResponse, error) {
	s.request.Resume = nil
	for _, partition := range slices.Sorted(maps.Keys(s.spans)) {
		s.request.Resume = append(s.request.Resume, s.spans[partition])
	}
	first := &pb.SubscribeResponse{}
	call, err := s.client.open(s.ctx, "Streams/Subscribe", s.request, first)
	if err != nil {
		return nil, err
	}
	s.call, s.request.StreamId = call, first.StreamId
	for _, span := range first.Spans {
		s.spans[span.Partition] = span
	}
	if first.MadeCursor {
		slog.InfoContext(s.ctx, fmt.Sprintf("weirgate: made cursor %s of stream %s, which was new or had expired", s.request.Cursor, s.request.Stream))
	}
	return first, nil
}
