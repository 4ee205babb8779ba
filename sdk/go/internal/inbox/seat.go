package inbox

import (
	"cmp"
	"slices"
	"time"

	"weirgate.invalid/sdk/go/internal/pb"
)

const (
	// Work stops a tenth of the lease early, and no more than this, to leave time to end it.
	longestMargin = time.Second
	// Beyond this many unconfirmed batches, verdicts are gathered until a confirmation comes.
	maxUnconfirmed = 64
	// A batch is closed at about this size, so that it fits in a message.
	batchBytes = 256 << 10
	// The owner ends an idle seat well before this, and may have no way to say so.
	forgetAfter = time.Minute
)

type seatID struct {
	partition uint32
	number    uint64
}

type seatState int

const (
	away     seatState = iota // The connection is new, and the seat has yet to ask whether it has ended.
	knocked                   // It has asked. The owner will send a recall or an end.
	recalled                  // It owes a report.
	present
	ended
)

// A seat is the reader's place at one partition: a lease, records, and verdicts until they are confirmed.
type seat struct {
	seatID
	epoch uint64
	state seatState

	lease      time.Duration
	deadline   time.Time // When work must stop.
	lastSentAt time.Time

	open   map[*Job]struct{} // Records that have no verdict.
	active int               // Those of them that run, and have not been told to stop.

	gathering   batch
	unconfirmed []batch
	sent        int // How many of the unconfirmed have been sent.
}

type batch struct {
	verdicts    *pb.Verdicts
	settled     []*Job
	bytes       int
	firstSentAt time.Time
}

func newSeat(now time.Time, id seatID, state seatState) *seat {
	return &seat{seatID: id, state: state, lastSentAt: now, open: map[*Job]struct{}{}, gathering: newBatch(1)}
}

func newBatch(sequence uint64) batch {
	return batch{verdicts: &pb.Verdicts{Sequence: sequence}}
}

func (s *seat) recall(epoch, applied uint64) {
	s.epoch, s.state = epoch, recalled
	if s.holdsNothing() && len(s.unconfirmed) == 0 {
		s.gathering.verdicts.Sequence = max(s.gathering.verdicts.Sequence, applied+1)
	}
}

func (s *seat) ack(job *Job) {
	s.gathering.verdicts.Acks = append(s.gathering.verdicts.Acks, job.Record.Offset)
	s.settle(job)
}

// fail uses up an attempt of the first of jobs. The owner takes back the rest of its run unasked.
func (s *seat) fail(jobs []*Job, failure *pb.Failure) {
	failure.Offset = jobs[0].Record.Offset
	s.gathering.verdicts.Failures = append(s.gathering.verdicts.Failures, failure)
	s.gathering.bytes += 16 + len(failure.Error)
	s.settle(jobs...)
}

func (s *seat) giveBack(jobs []*Job) {
	for _, job := range jobs {
		s.gathering.verdicts.Untried = append(s.gathering.verdicts.Untried, job.Record.Offset)
	}
	s.settle(jobs...)
}

func (s *seat) settle(jobs ...*Job) {
	for _, job := range jobs {
		delete(s.open, job)
	}
	s.gathering.settled = append(s.gathering.settled, jobs...)
	s.gathering.bytes += 8 * len(jobs)
	if s.gathering.bytes >= batchBytes {
		s.closeBatch()
	}
}

// announce says that job is about to run alone, and gives the batch that must be confirmed first.
func (s *seat) announce(job *Job) uint64 {
	s.gathering.verdicts.Starting = new(job.Record.Offset)
	s.closeBatch()
	return s.gathering.verdicts.Sequence - 1
}

func (s *seat) closeBatch() {
	s.unconfirmed = append(s.unconfirmed, s.gathering)
	s.gathering = newBatch(s.gathering.verdicts.Sequence + 1)
}

func (s *seat) isConfirmed(sequence uint64) bool {
	return len(s.unconfirmed) == 0 || s.unconfirmed[0].verdicts.Sequence > sequence
}

func (s *seat) confirm(confirm *pb.Confirm) {
	for s.sent > 0 && s.unconfirmed[0].verdicts.Sequence <= confirm.Sequence {
		if first := s.unconfirmed[0]; first.verdicts.Sequence == confirm.Sequence {
			s.lease = time.Duration(confirm.LeaseMs) * time.Millisecond
			if until := first.firstSentAt.Add(s.lease - min(s.lease/10, longestMargin)); until.After(s.deadline) {
				s.deadline = until
			}
		}
		s.unconfirmed = slices.Delete(s.unconfirmed, 0, 1)
		s.sent--
	}
}

func (s *seat) hasLease(now time.Time) bool {
	return now.Before(s.deadline)
}

// holdsNothing says whether every record has a confirmed verdict.
func (s *seat) holdsNothing() bool {
	hasVerdicts := func(b batch) bool { return len(b.settled) > 0 }
	return len(s.open) == 0 && !hasVerdicts(s.gathering) && !slices.ContainsFunc(s.unconfirmed, hasVerdicts)
}

func (s *seat) isForgotten(now time.Time) bool {
	return s.state != recalled && now.Sub(s.lastSentAt) > max(s.lease, forgetAfter) && s.holdsNothing()
}

// renewalDueAt is zero if there is nothing to renew, or no way to.
func (s *seat) renewalDueAt() time.Time {
	if s.state != present || len(s.open) == 0 || s.sent >= maxUnconfirmed {
		return time.Time{}
	}
	return s.lastSentAt.Add(max(s.lease/3, time.Millisecond))
}

// nextRequest gives nil if there is nothing to say. After a Leave the seat is no more.
func (s *seat) nextRequest(now time.Time, isClosing bool) *pb.SeatRequest {
	switch {
	case s.state == ended && len(s.open) == 0,
		isClosing && (s.state == recalled || s.state == present) && s.holdsNothing():
		return s.address(&pb.SeatRequest{Message: &pb.SeatRequest_Leave{Leave: &pb.Leave{}}})
	case s.state == away:
		s.state = knocked
		return s.address(&pb.SeatRequest{Message: &pb.SeatRequest_Verdicts{Verdicts: &pb.Verdicts{}}})
	case s.state == recalled:
		s.state = present
		return s.address(&pb.SeatRequest{Message: &pb.SeatRequest_Report{Report: s.report(now)}})
	case s.state != present || s.sent >= maxUnconfirmed:
		return nil
	}
	if s.sent == len(s.unconfirmed) {
		if due := s.renewalDueAt(); len(s.gathering.settled) == 0 && (due.IsZero() || now.Before(due)) {
			return nil
		}
		s.closeBatch()
	}
	return s.address(&pb.SeatRequest{Message: &pb.SeatRequest_Verdicts{Verdicts: s.sendNext(now)}})
}

func (s *seat) address(request *pb.SeatRequest) *pb.SeatRequest {
	request.Partition, request.Seat = s.partition, s.number
	return request
}

func (s *seat) sendNext(now time.Time) *pb.Verdicts {
	next := &s.unconfirmed[s.sent]
	next.firstSentAt, s.lastSentAt = now, now
	s.sent++
	return next.verdicts
}

func (s *seat) report(now time.Time) *pb.Report {
	s.closeBatch()
	for s.sent < len(s.unconfirmed) {
		s.sendNext(now)
	}
	report := &pb.Report{Epoch: s.epoch}
	claim := func(job *Job, settledIn uint64) {
		report.Claims = append(report.Claims, &pb.Claim{Offset: job.Record.Offset, KeyId: job.run.key.id, SettledIn: settledIn})
	}
	for _, batch := range s.unconfirmed {
		report.Batches = append(report.Batches, batch.verdicts)
		for _, job := range batch.settled {
			claim(job, batch.verdicts.Sequence)
		}
	}
	for job := range s.open {
		claim(job, 0)
	}
	slices.SortStableFunc(report.Claims, func(a, b *pb.Claim) int { return cmp.Compare(a.Offset, b.Offset) })
	return report
}
