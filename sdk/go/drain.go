package weirgate

import (
	"context"
	"fmt"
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

// awaitDrain asks for the group's status until all that it had at the start is dealt with.
func (c *Client) awaitDrain(ctx context.Context, atStart *pb.Group) (Drained, error) {
	request := &pb.GetGroupRequest{Stream: atStart.Stream, Group: atStart.Group}
	for pause := 5 * time.Millisecond; ; pause = min(pause*3/2, 100*time.Millisecond) {
		if err := sleep(ctx, pause); err != nil {
			return Drained{}, err
		}
		now := &pb.Group{}
		if err := c.ask(ctx, "Groups/GetGroup", request, now); isTransient(err) {
			continue
		} else if err != nil {
			return Drained{}, err
		}
		if isDone, err := checkDrain(atStart, now); err != nil {
			return Drained{}, err
		} else if isDone {
			return drainedBetween(atStart.Progress, now.Progress), nil
		}
	}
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
	return errorf(ErrStuck, "in group %s of stream %s, no record has succeeded, and many have failed%s; mend the cause and run this again. The last error was: %q",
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
