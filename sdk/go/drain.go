package weirgate

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"weirgate.invalid/sdk/go/internal/pb"
)

// Drained says how a drain ended.
type Drained struct {
	Held        int64 // Keys that wait for an operator.
	DeadLetters int64 // Those that were written meanwhile.
	Dropped     int64 // Records that [OnFailureSkip] dropped meanwhile.
	Lost        int64 // Offsets that retention removed meanwhile, before they were finished.
}

// A drain that was stopped waits this long for its last counts.
const lastStatusTimeout = 2 * time.Second

// A drain follows a group's status, from the one that it had at the start.
type drain struct {
	client          *Client
	atStart, latest *pb.Group
}

// wait returns nil once all that the group had at the start is dealt with.
func (d *drain) wait(ctx context.Context) error {
	var retries backoff
	for pause := 5 * time.Millisecond; ; pause = min(pause*3/2, 100*time.Millisecond) {
		if err := sleep(ctx, pause); err != nil {
			return err
		}
		switch err := d.refresh(ctx, true); {
		case isTransient(err):
			// The reader already warns of a server that is away.
			continue
		case isStorageFault(err):
			if err := retries.waitOut(ctx, err); err != nil {
				return err
			}
			continue
		case err != nil:
			return err
		}
		retries = backoff{}
		if isDone, err := checkDrain(d.atStart, d.latest); isDone || err != nil {
			return err
		}
	}
}

// refresh asks for the status. With forDrain, the server ends an outage once every record has been tried, so that the
// drain can end.
func (d *drain) refresh(ctx context.Context, forDrain bool) error {
	request := &pb.GetGroupRequest{Stream: d.atStart.Stream, Group: d.atStart.Group, ForDrain: forDrain}
	status := &pb.Group{}
	if err := d.client.ask(ctx, "Groups/GetGroup", request, status); err != nil {
		return err
	}
	d.latest = status
	return nil
}

// refreshAfterStop takes in the last verdicts. If no server answers, the counts stay as they were last seen.
func (d *drain) refreshAfterStop(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lastStatusTimeout)
	defer cancel()
	_ = d.refresh(ctx, false)
}

func (d *drain) counts() Drained {
	return drainedBetween(d.atStart.Progress, d.latest.Progress)
}

// unfinished gives the error of a drain that left records or lost some, or else nil.
// Its argument stoppedBy is the error of the context that ended it early, if one did.
func unfinished(group Group, stoppedBy error, lost int64) error {
	var causes []string
	if stoppedBy != nil {
		causes = append(causes, fmt.Sprintf("it was stopped before its end (%v); run it again to finish the rest", stoppedBy))
	}
	if lost > 0 {
		const advice = "produce them again if they are needed, and raise the stream's --max-age or --max-size"
		causes = append(causes, fmt.Sprintf("retention removed %d of its records before they were finished; %s", lost, advice))
	}
	if causes == nil {
		return nil
	}
	message := fmt.Sprintf("the drain of group %s of stream %s did not finish: %s", group.Name, group.Stream, strings.Join(causes, ". Also, "))
	return &Error{Reason: ErrUnfinished, message: message, cause: stoppedBy}
}

// contextCause gives the context's error that is behind err, if there is one.
func contextCause(err error) error {
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return errors.Unwrap(err)
	}
	return nil
}

// checkDrain gives an error if there is more to do, and it cannot be done.
func checkDrain(atStart, now *pb.Group) (isDone bool, err error) {
	var stuck *pb.GroupPartition
	canGoOn := false
	for i := range min(len(atStart.Partitions), len(now.Partitions)) {
		then, partition := atStart.Partitions[i], now.Partitions[i]
		// An outage may be left from earlier workers, so it takes a failure of these to show that it goes on.
		if !now.Progress.GetSucceeded() && partition.FailedProbes > then.FailedProbes {
			return false, nothingSucceeds(now)
		}
		isOpen := partition.DrainedTo < then.End || partition.Progress.GetRedriving() > 0 ||
			partition.Condition == pb.Condition_CONDITION_STOPPED ||
			hasNoEnd(then) && (hasNoEnd(partition) || partition.DrainedTo < partition.End)
		if isOpen && !isStuck(partition) {
			canGoOn = true
		} else if isOpen && stuck == nil {
			stuck = partition
		}
	}
	if stuck != nil && !canGoOn {
		return false, errorf(ErrStuck, "group %s cannot go on in partition %d of stream %s: %s", now.Group, stuck.Partition, now.Stream, stuck.Reason)
	}
	return !canGoOn, nil
}

func isStuck(partition *pb.GroupPartition) bool {
	if partition.Condition == pb.Condition_CONDITION_READ_ERROR && partition.MayPass {
		return false
	}
	progress := partition.Progress
	switch partition.Condition {
	case pb.Condition_CONDITION_STOPPED:
		return progress.GetRunning() == 0
	case pb.Condition_CONDITION_READ_ERROR, pb.Condition_CONDITION_KEY_BUDGET:
		return progress.GetRunning() == 0 && progress.GetDelayed() == 0 && partition.Grantable == 0
	default:
		return false
	}
}

func nothingSucceeds(group *pb.Group) error {
	setAside := ""
	if count := group.Progress.GetDead() + group.Progress.GetDropped(); count > 0 {
		setAside = fmt.Sprintf(" (%d ran out of attempts, and will not run again unaided)", count)
	}
	return errorf(ErrStuck, "in group %s of stream %s, no record has succeeded, and many have failed%s; fix the cause and run this again. The last error was: %q",
		group.Group, group.Stream, setAside, group.LastError)
}

func drainedBetween(then, now *pb.Progress) Drained {
	growth := func(then, now uint64) int64 { return max(int64(now)-int64(then), 0) }
	return Drained{
		Held:        int64(now.GetHeld()),
		DeadLetters: growth(then.GetDeadTotal(), now.GetDeadTotal()),
		Dropped:     growth(then.GetDropped(), now.GetDropped()),
		Lost:        growth(then.GetLost(), now.GetLost()),
	}
}

// hasNoEnd says that it only seems to have nothing left, since the server could not learn where it ends.
func hasNoEnd(partition *pb.GroupPartition) bool {
	return partition.Condition == pb.Condition_CONDITION_READ_ERROR && partition.End <= partition.Floor
}
