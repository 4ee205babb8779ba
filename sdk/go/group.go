package weirgate

import (
	"context"
	"time"

	"weirgate.invalid/sdk/go/internal/pb"
)

const (
	maxConcurrency = 100_000
	defaultGrace   = 25 * time.Second
	defaultTimeout = 5 * time.Minute
)

// A Group names a group to work in. It is made if it is missing, and the settings that are not zero are applied to it.
type Group struct {
	Stream string
	Name   string

	From      string        // Where a new group starts, as in [SubscribeOptions]. On Kafka it must be given.
	Order     Order         // It is an error if the group exists with another.
	Attempts  int           // How many times a record may fail, or [UnlimitedAttempts]. A new group has 5.
	Backoff   time.Duration // The wait after a first failure, which doubles up to 5 minutes. A new group has 1 second.
	Lease     time.Duration // How long a silent reader keeps its records. A new group has 30 seconds.
	OnFailure OnFailure

	// Grace is how long this reader's handlers get to finish once it stops. Zero is 25 seconds.
	Grace time.Duration
	// Timeout is how long this reader's handler may take over a record before the attempt fails. Zero is 5 minutes.
	Timeout time.Duration
}

// UnlimitedAttempts lets a record fail any number of times.
const UnlimitedAttempts = -1

// An Order says which records must run one at a time, in the order of their offsets.
type Order string

// The orders, spelt as on the command line.
const (
	OrderKey       Order = "key"       // Those with one key. A new group has this.
	OrderPartition Order = "partition" // Those of one partition.
	OrderNone      Order = "none"      // No two.
)

// OnFailure says what becomes of a record whose attempts have run out.
type OnFailure string

// The choices, spelt as on the command line.
const (
	OnFailureHold       OnFailure = "hold"        // Its key waits. A new group with an order has this.
	OnFailureDeadLetter OnFailure = "dead-letter" // It becomes a dead letter. A new group with no order has this.
	OnFailureSkip       OnFailure = "skip"        // It is dropped.
)

var (
	orders = map[Order]pb.Order{
		"":             pb.Order_ORDER_UNSPECIFIED,
		OrderKey:       pb.Order_ORDER_KEY,
		OrderPartition: pb.Order_ORDER_PARTITION,
		OrderNone:      pb.Order_ORDER_NONE,
	}
	onFailures = map[OnFailure]pb.OnFailure{
		"":                  pb.OnFailure_ON_FAILURE_UNSPECIFIED,
		OnFailureHold:       pb.OnFailure_ON_FAILURE_HOLD,
		OnFailureDeadLetter: pb.OnFailure_ON_FAILURE_DEAD_LETTER,
		OnFailureSkip:       pb.OnFailure_ON_FAILURE_SKIP,
	}
)

// Work runs handler on up to concurrency records at once, on as many goroutines, and follows the stream.
// Once it has begun, it waits for a server that is away for as long as that takes.
//
// Ending ctx stops it cleanly: nothing new starts, running handlers finish, their verdicts are confirmed,
// and it returns nil. It waits for a handler until the group's Timeout, and no longer.
//
// If more than concurrency plus 100 handlers still run after their timeout, it stops with [ErrLimitReached].
func (c *Client) Work(ctx context.Context, group Group, concurrency int, handler Handler) error {
	if _, err := c.prepare(ctx, group, concurrency, handler); err != nil {
		if contextError(ctx) != nil {
			return nil
		}
		return err
	}
	return c.read(ctx, group, concurrency, handler)
}

// Drain is as [Client.Work], until all that is in the stream now is finished, held, or behind a held key.
//
// If ctx ends first, it stops as cleanly, and fails with [ErrUnfinished], which wraps the context's error. It also fails
// with that if retention removes unfinished records meanwhile. The counts are given either way.
func (c *Client) Drain(ctx context.Context, group Group, concurrency int, handler Handler) (Drained, error) {
	atStart, err := c.prepare(ctx, group, concurrency, handler)
	if stoppedBy := contextCause(err); stoppedBy != nil {
		return Drained{}, unfinished(group, stoppedBy, 0)
	} else if err != nil {
		return Drained{}, err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	readErrs := make(chan error)
	go func() {
		err := c.read(ctx, group, concurrency, handler)
		stop()
		readErrs <- err
	}()
	drain := &drain{client: c, atStart: atStart, latest: atStart}
	err = drain.wait(ctx)
	stop()
	if readErr := <-readErrs; readErr != nil {
		return drain.counts(), readErr
	}
	stoppedBy := contextCause(err)
	if stoppedBy != nil {
		drain.refreshAfterStop(ctx)
	} else if err != nil {
		return drain.counts(), err
	}
	drained := drain.counts()
	return drained, unfinished(group, stoppedBy, drained.Lost)
}

// prepare makes the group or applies its settings, and gives its status.
func (c *Client) prepare(ctx context.Context, group Group, concurrency int, handler Handler) (*pb.Group, error) {
	if concurrency < 1 || concurrency > maxConcurrency {
		return nil, errorf(ErrInvalidArgument, "the concurrency must be from 1 to %d", maxConcurrency)
	}
	order, isOrder := orders[group.Order]
	onFailure, isOnFailure := onFailures[group.OnFailure]
	var args arguments
	args.check(handler != nil, "the handler", nil)
	args.check(isOrder, "Order is key, partition or none, and", group.Order)
	args.check(isOnFailure, "OnFailure is hold, dead-letter or skip, and", group.OnFailure)
	args.check(group.Grace >= 0, "Grace", group.Grace)
	args.check(group.Timeout >= 0, "Timeout", group.Timeout)
	attempts := unlessZero(group.Attempts)
	if group.Attempts == UnlimitedAttempts {
		attempts = new(0)
	}
	settings := &pb.GroupSettings{
		Order:     order,
		OnFailure: onFailure,
		Attempts:  args.count("Attempts", attempts),
		BackoffMs: args.millis("Backoff", unlessZero(group.Backoff)),
		LeaseMs:   args.millis("Lease", unlessZero(group.Lease)),
	}
	if args.err != nil {
		return nil, args.err
	}
	request := &pb.CreateGroupRequest{Stream: group.Stream, Group: group.Name, From: group.From, Settings: settings, OrUpdate: true}
	status := &pb.Group{}
	return status, c.ask(ctx, "Groups/CreateGroup", request, status)
}
