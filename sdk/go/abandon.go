package weirgate

import (
	"errors"
	"log/slog"
	"sync"
	"time"

	"weirgate.invalid/sdk/go/internal/inbox"
)

const (
	// The abandoned handlers of a group may outnumber the concurrency by this many.
	spareAbandoned = 100
	// Nothing tells a reader when a handler that another one abandoned returns.
	blockedReviewedEvery = 50 * time.Millisecond
	// The end of the work waits this long for abandoned handlers to clean up.
	cleanUpTime = time.Second
)

var errTimedOut = errors.New("the handler gave no answer within its timeout, so the attempt has failed")

// abandonedByGroup has an [inbox.Abandoned] for each group, since a handler can outlast the call that began it.
var abandonedByGroup sync.Map

func abandonedOf(servers string, group Group) *inbox.Abandoned {
	abandoned, _ := abandonedByGroup.LoadOrStore([3]string{servers, group.Stream, group.Name}, &inbox.Abandoned{})
	return abandoned.(*inbox.Abandoned)
}

// abandonOverdue cancels the handlers whose timeout has passed, and waits for them no longer.
func (r *reader) abandonOverdue(now time.Time) {
	for _, job := range r.inbox.AbandonOverdue(now) {
		r.running[job](errTimedOut)
		delete(r.running, job)
		r.ownAbandoned++
		// A logger can block, and this goroutine must not.
		go slog.WarnContext(r.values, "weirgate: "+errTimedOut.Error(), "stream", r.group.Stream, "partition", job.Partition, "offset", job.Record.Offset)
		if count := r.abandoned.Count(); count > r.maxAbandoned && r.overload == nil {
			r.overload = errorf(ErrLimitReached, "%d handlers still run after their timeout; make the handler return when its context ends, and restart this process", count)
			r.beginStop(now)
		}
	}
}

// outlastAbandoned is for a reader that has left. It goes on freeing the keys of its abandoned handlers as they return,
// but keeps its caller for only a moment.
func (r *reader) outlastAbandoned() {
	allReturned := make(chan struct{})
	go func() {
		defer close(allReturned)
		for r.ownAbandoned > 0 {
			r.finish(<-r.crew.results)
		}
	}()
	select {
	case <-allReturned:
	case <-time.After(cleanUpTime):
	}
}
