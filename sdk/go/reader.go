package weirgate

import (
	"cmp"
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"time"

	"weirgate.invalid/sdk/go/internal/inbox"
	"weirgate.invalid/sdk/go/internal/pb"
)

// How long a stop waits for the server to confirm the last verdicts, or a cursor's last position.
const confirmTimeout = 10 * time.Second

var (
	errLeaseEnding = errors.New("the lease could not be renewed, so the record may go to another reader")
	errGraceOver   = errors.New("the work has stopped, and its grace is over")
)

// A reader joins an inbox to a link, to handlers and to the clock. One goroutine owns it, and blocks
// only in wait, so that nothing can keep it from cancelling a handler in time.
type reader struct {
	inbox *inbox.Inbox
	link  *link
	queue chan *pb.ReadRequest // Nil while there is no call to send on.
	timer *time.Timer

	group   Group
	crew    *crew
	values  context.Context
	running map[*inbox.Job]context.CancelCauseFunc

	abandoned       *inbox.Abandoned // These are the group's, in the whole process.
	ownAbandoned    int              // So many of them are on this reader's crew.
	maxAbandoned    int
	overload        error // This is set once there are too many.
	reviewBlockedAt time.Time

	stop        <-chan struct{}
	isStopping  bool
	graceEndsAt time.Time
	givesUpAt   time.Time
	failures    int   // Calls that have broken, or not begun, since one last began.
	failure     error // One that no new call can fix.
}

// read takes part in a group until ctx ends, or there is an error that no new call can fix.
func (c *Client) read(ctx context.Context, group Group, concurrency int, handler Handler) error {
	join := &pb.Join{Stream: group.Stream, Group: group.Name, Reader: 1 + rand.Uint64N(math.MaxUint64)}
	abandoned := abandonedOf(c.servers, group)
	r := &reader{
		inbox:   inbox.New(concurrency, cmp.Or(group.Timeout, defaultTimeout), abandoned),
		link:    &link{client: c, join: join, events: make(chan linkEvent, 16), sent: make(chan struct{}, 1)},
		timer:   time.NewTimer(0),
		group:   group,
		crew:    newCrew(handler, concurrency),
		values:  context.WithoutCancel(ctx),
		running: map[*inbox.Job]context.CancelCauseFunc{},
		stop:    ctx.Done(),

		abandoned:    abandoned,
		maxAbandoned: concurrency + spareAbandoned,
	}
	defer r.outlastAbandoned()
	linkCtx, cut := context.WithCancel(r.values)
	defer cut()
	defer r.crew.dismiss()
	go r.link.run(linkCtx)

	for {
		now := time.Now()
		wakeAt := r.act(now)
		if r.isStopping && len(r.running) == 0 {
			if r.givesUpAt.IsZero() {
				r.givesUpAt = now.Add(confirmTimeout)
			}
			if isOver, err := r.leave(now); isOver {
				return cmp.Or(r.overload, err)
			}
			wakeAt = inbox.Earliest(wakeAt, r.givesUpAt)
		}
		r.wait(wakeAt)
	}
}

// act does all that is due, and says when more will be.
func (r *reader) act(now time.Time) time.Time {
	select {
	case <-r.stop:
		r.beginStop(now)
	default:
	}
	r.abandonOverdue(now)
	r.cancel(r.inbox.StopLapsed(now), errLeaseEnding)
	if !r.graceEndsAt.IsZero() && !now.Before(r.graceEndsAt) {
		r.graceEndsAt = time.Time{}
		r.cancel(r.inbox.StopAll(), errGraceOver)
	}
	if r.inbox.HasBlocked() && !now.Before(r.reviewBlockedAt) {
		r.reviewBlockedAt = now.Add(blockedReviewedEvery)
		r.inbox.ReviewBlocked(now)
	}
	for job := r.inbox.Start(now); job != nil; job = r.inbox.Start(now) {
		r.start(job)
	}
	wakeAt := inbox.Earliest(r.inbox.LapsesAt(), r.graceEndsAt)
	wakeAt = inbox.Earliest(wakeAt, r.inbox.OverdueAt())
	if r.inbox.HasBlocked() {
		wakeAt = inbox.Earliest(wakeAt, r.reviewBlockedAt)
	}
	for len(r.queue) < cap(r.queue) {
		request := r.inbox.NextRequest(now)
		if request == nil {
			return inbox.Earliest(wakeAt, r.inbox.RequestDueAt())
		}
		r.queue <- request
	}
	return wakeAt
}

func (r *reader) start(job *inbox.Job) {
	ctx, cancel := context.WithCancelCause(r.values)
	r.running[job] = cancel
	record := decodeRecord(r.group.Stream, job.Partition, job.Attempt, job.Record)
	record.Redriven = job.Redriven
	r.crew.start(task{ctx, job, record}, len(r.running)+r.ownAbandoned)
}

func (r *reader) cancel(jobs []*inbox.Job, cause error) {
	for _, job := range jobs {
		r.running[job](cause)
	}
}

func (r *reader) beginStop(now time.Time) {
	if !r.isStopping {
		r.isStopping, r.stop = true, nil
		r.graceEndsAt = now.Add(cmp.Or(r.group.Grace, defaultGrace))
		r.inbox.Close()
	}
}

// leave is for a reader that has stopped, and whose handlers have all returned or are abandoned.
func (r *reader) leave(now time.Time) (isOver bool, err error) {
	switch {
	case r.failure != nil:
		return true, r.failure
	case r.queue != nil && r.inbox.HasLeft():
		// The server ends the call once it has taken in all that was sent.
		close(r.queue)
		r.awaitCallEnd()
		return true, nil
	case r.inbox.IsSettled():
		// Idle seats are worth one more call, but no wait for a server that is away.
		return r.inbox.HasLeft() || r.failures > 1 || !now.Before(r.givesUpAt), nil
	case !now.Before(r.givesUpAt):
		return true, errorf(ErrInterrupted, "the server did not confirm the last verdicts, so those records may run again")
	default:
		return false, nil
	}
}

func (r *reader) awaitCallEnd() {
	r.timer.Reset(time.Until(r.givesUpAt))
	for {
		select {
		case event := <-r.link.events:
			if event.broke != nil {
				return
			}
		case <-r.timer.C:
			return
		}
	}
}

// wait takes in at least one event, or returns at wakeAt.
func (r *reader) wait(wakeAt time.Time) {
	if wakeAt.IsZero() {
		r.timer.Stop()
	} else {
		r.timer.Reset(time.Until(wakeAt))
	}
	select {
	case result := <-r.crew.results:
		r.finish(result)
	case event := <-r.link.events:
		r.hear(event)
	case <-r.link.sent:
	case <-r.timer.C:
	case <-r.stop:
	}
	for range len(r.crew.results) {
		r.finish(<-r.crew.results)
	}
	for range len(r.link.events) {
		r.hear(<-r.link.events)
	}
}

func (r *reader) finish(result result) {
	cancel, isAwaited := r.running[result.job]
	if !isAwaited {
		r.abandoned.Remove(result.job)
		r.ownAbandoned--
		return
	}
	cancel(nil)
	delete(r.running, result.job)
	r.inbox.Finish(time.Now(), result.job, result.took, result.failure)
}

func (r *reader) hear(event linkEvent) {
	now := time.Now()
	switch {
	case event.joined != nil:
		r.queue, r.failures = event.joined, 0
		r.inbox.Connected()
	case event.response != nil:
		for _, response := range event.response.Seats {
			r.inbox.Receive(now, response)
		}
	default:
		r.queue = nil
		r.failures++
		if !mayPass(event.broke) {
			r.failure = event.broke
			r.beginStop(now)
		}
	}
}
