package inbox

import (
	"fmt"
	"time"

	"weirgate.invalid/sdk/go/internal/pb"
)

// AbandonOverdue fails the running jobs whose timeout has passed, frees their places, and gives them.
// In place of Finish, each must be followed by one call of [Abandoned.Remove]; its key is busy until then.
func (in *Inbox) AbandonOverdue(now time.Time) []*Job {
	if in.overdueAt.IsZero() || now.Before(in.overdueAt) {
		return nil
	}
	in.overdueAt = time.Time{}
	var overdue []*Job
	for key, job := range in.running {
		if dueAt := job.run.startedAt.Add(in.timeout); now.Before(dueAt) {
			in.overdueAt = Earliest(in.overdueAt, dueAt)
			continue
		}
		in.abandoned.add(job)
		delete(in.running, key)
		in.lonerRuns = false
		if !job.isStopped {
			job.run.seat.active--
		}
		in.pace.timed(in.timeout)
		job.run.seat.fail(job.run.jobs, in.timedOut())
		overdue = append(overdue, job)
	}
	return overdue
}

// OverdueAt says when to call AbandonOverdue. Zero is never. It may be early, which spares quick jobs any search.
func (in *Inbox) OverdueAt() time.Time {
	return in.overdueAt
}

func (in *Inbox) timedOut() *pb.Failure {
	text := "the handler gave no answer within the timeout of " + durationText(in.timeout)
	return &pb.Failure{Kind: pb.FailureKind_FAILURE_KIND_CRASH, Error: text}
}

// keptWaiting gives the failure of a job that has waited a whole timeout for an abandoned one of its key.
func (in *Inbox) keptWaiting(job, abandoned *Job) *pb.Failure {
	if job.Record.Offset == abandoned.Record.Offset {
		return in.timedOut()
	}
	// No handler has seen this record, so it must not run out of attempts and be skipped or made a dead letter.
	const advice = "restart its process if it does not return, and run `weirgate group retry`"
	text := fmt.Sprintf("the handler of offset %d of this key still runs after its timeout; %s", abandoned.Record.Offset, advice)
	return &pb.Failure{Kind: pb.FailureKind_FAILURE_KIND_HOLD, Error: text}
}

// durationText writes a duration as the server does, in its two largest units: "5m", or "1s 500ms".
func durationText(duration time.Duration) string {
	units := []struct {
		size time.Duration
		name string
	}{{24 * time.Hour, "d"}, {time.Hour, "h"}, {time.Minute, "m"}, {time.Second, "s"}, {time.Millisecond, "ms"}}
	for i, unit := range units[:len(units)-1] {
		if duration < unit.size {
			continue
		}
		text, next := fmt.Sprintf("%d%s", duration/unit.size, unit.name), units[i+1]
		if rest := duration % unit.size / next.size; rest > 0 {
			text += fmt.Sprintf(" %d%s", rest, next.name)
		}
		return text
	}
	return fmt.Sprintf("%dms", duration.Milliseconds())
}
