// Package inbox is the reader's side of Groups.Read, with no I/O and no clock.
//
// Every granted record is in one run, which waits or is running, until it is settled once.
package inbox

import (
	"slices"
	"time"

	"weirgate.invalid/sdk/go/internal/pb"
)

const (
	// A record that has not started after this long is given back, for a reader that is free.
	staleAfter = 500 * time.Millisecond
	// How long the verdicts of quick handlers wait for others.
	gatherFor = 3 * time.Millisecond
	// A request is closed after this many seats' messages, so that it fits in a message.
	seatsInRequest = 16
)

// An Inbox decides what one reader runs and sends. It is for one goroutine.
type Inbox struct {
	seats map[seatID]*seat
	pace  pace

	timeout   time.Duration
	overdueAt time.Time // No running job is overdue before this.
	abandoned *Abandoned

	running map[key]*Job
	resumed []*run // Begun, and between two records.
	// These start in the order of their grants, not of their offsets, so a retry never overtakes an untried record.
	waiting []*run
	// Their key is still with a handler that outlived its lease or its timeout. They use no credit, or they
	// would hold up other keys, and never go stale, or another reader would run them beside that handler.
	blocked []*run
	// They may kill readers. While there are any, nothing else starts.
	loners    []*run
	lonerRuns bool

	waitingBytes int64
	lastSentAt   time.Time
	nextSweepAt  time.Time
	isGathering  bool
	isClosing    bool
}

// New makes an inbox that runs up to concurrency jobs at once, each for no longer than timeout.
func New(concurrency int, timeout time.Duration, abandoned *Abandoned) *Inbox {
	return &Inbox{
		seats:     map[seatID]*seat{},
		running:   map[key]*Job{},
		pace:      pace{concurrency: concurrency, runLength: 1},
		timeout:   timeout,
		abandoned: abandoned,
	}
}

// Connected says that a new call has begun.
func (in *Inbox) Connected() {
	in.pace.given = credit{}
	for _, seat := range in.seats {
		if seat.state != ended {
			seat.state = away
		}
	}
}

// Receive takes in a message of the present call.
func (in *Inbox) Receive(now time.Time, response *pb.SeatResponse) {
	id := seatID{response.Partition, response.Seat}
	seat := in.seats[id]
	if seat == nil {
		seat = newSeat(now, id, away)
		// Of a seat that it does not know, the reader holds nothing, so it leaves.
		if response.GetGrant() != nil {
			seat.state = ended
		}
		in.seats[id] = seat
	}
	if grant := response.GetGrant(); grant != nil {
		in.accept(now, seat, response.Epoch, grant)
		return
	}
	if response.Epoch < seat.epoch || seat.state == ended {
		return
	}
	switch message := response.Message.(type) {
	case *pb.SeatResponse_Recall:
		seat.recall(response.Epoch, message.Recall.Applied)
	case *pb.SeatResponse_Confirm:
		seat.confirm(message.Confirm)
	case *pb.SeatResponse_GiveBack:
		in.withdraw(seat)
	case *pb.SeatResponse_Ended:
		seat.state = ended
		in.withdraw(seat)
	}
}

// withdraw starts nothing more of a seat's grants so far. The rest of a running job's run goes back when that finishes.
func (in *Inbox) withdraw(seat *seat) {
	for job := range seat.open {
		job.run.isWithdrawn = true
	}
	in.giveBackAll(func(r *run) bool { return r.isWithdrawn })
}

func (in *Inbox) accept(now time.Time, seat *seat, epoch uint64, grant *pb.Grant) {
	runs := runsOf(now, seat, grant)
	in.pace.granted(len(runs), grant)
	if seat.epoch != epoch || seat.state != present && seat.state != recalled {
		return
	}
	for _, run := range runs {
		for _, job := range run.jobs {
			seat.open[job] = struct{}{}
		}
		in.waitingBytes += run.bytes
		if run.jobs[0].isAlone {
			in.loners = append(in.loners, run)
		} else {
			in.waiting = append(in.waiting, run)
		}
	}
	if in.isClosing {
		in.Close()
	}
}

// Start gives a job to run now, or nil. Each must be followed by one call of Finish, unless it is abandoned.
func (in *Inbox) Start(now time.Time) *Job {
	run := in.nextRun(now)
	if run == nil {
		return nil
	}
	in.waitingBytes -= run.bytes
	run.bytes = 0
	job := run.jobs[0]
	in.running[run.key] = job
	run.seat.active++
	run.startedAt = now
	if in.overdueAt.IsZero() {
		in.overdueAt = now.Add(in.timeout)
	}
	return job
}

func (in *Inbox) nextRun(now time.Time) *run {
	if in.lonerRuns || len(in.running) >= in.pace.concurrency {
		return nil
	}
	// One that cannot start must not be announced, nor keep the others waiting.
	for len(in.loners) > 0 && in.abandoned.jobOf(in.loners[0].key) != nil {
		in.block(take(&in.loners, 0))
	}
	if len(in.loners) > 0 {
		loner := in.loners[0]
		if loner.announced == 0 || !loner.seat.isConfirmed(loner.announced) || !loner.seat.hasLease(now) {
			return nil
		}
		in.lonerRuns = true
		return take(&in.loners, 0)
	}
	for _, queue := range []*[]*run{&in.resumed, &in.waiting} {
		for {
			at := slices.IndexFunc(*queue, func(r *run) bool { return r.seat.hasLease(now) })
			if at < 0 {
				break
			}
			run := take(queue, at)
			if in.running[run.key] == nil && in.abandoned.jobOf(run.key) == nil {
				return run
			}
			in.block(run)
		}
	}
	return nil
}

func (in *Inbox) block(run *run) {
	in.blocked = append(in.blocked, run)
	in.waitingBytes -= run.bytes
	run.bytes = 0
	run.announced = 0
}

// take is quick near the front of the queue.
func take(queue *[]*run, at int) *run {
	runs := *queue
	taken := runs[at]
	copy(runs[1:], runs[:at])
	runs[0], *queue = nil, runs[1:]
	return taken
}

// Finish says that a job's handler has returned. A nil failure is an ack.
// A job that was told to stop may have been cut short, so it goes back untried whatever it says.
func (in *Inbox) Finish(now time.Time, job *Job, took time.Duration, failure *pb.Failure) {
	run, seat := job.run, job.run.seat
	delete(in.running, run.key)
	in.lonerRuns = false
	in.ReviewBlocked(now)
	if job.isStopped {
		seat.giveBack(run.jobs)
		return
	}
	seat.active--
	in.pace.timed(took)
	if failure != nil {
		seat.fail(run.jobs, failure)
		return
	}
	seat.ack(job)
	run.jobs, run.waitsSince = run.jobs[1:], now
	if in.isClosing || run.isWithdrawn {
		seat.giveBack(run.jobs)
	} else if len(run.jobs) > 0 {
		in.resumed = append(in.resumed, run)
	}
}

// HasBlocked says whether any run waits for a handler that was told to stop.
func (in *Inbox) HasBlocked() bool {
	return len(in.blocked) > 0
}

// ReviewBlocked lines up the blocked runs whose keys are free, and fails those that have waited a whole timeout.
// Call it every so often while there are any.
func (in *Inbox) ReviewBlocked(now time.Time) {
	in.blocked = slices.DeleteFunc(in.blocked, func(r *run) bool {
		if abandoned := in.abandoned.jobOf(r.key); abandoned != nil {
			isOverdue := now.Sub(r.waitsSince) >= in.timeout
			if isOverdue {
				r.seat.fail(r.jobs, in.keptWaiting(r.jobs[0], abandoned))
			}
			return isOverdue
		}
		if in.running[r.key] != nil {
			return false
		}
		r.waitsSince = now
		if r.jobs[0].isAlone {
			in.loners = append(in.loners, r)
		} else {
			in.resumed = append(in.resumed, r)
		}
		return true
	})
}

// StopLapsed gives the running jobs whose lease is about to end, each once.
func (in *Inbox) StopLapsed(now time.Time) []*Job {
	if at := in.LapsesAt(); at.IsZero() || now.Before(at) {
		return nil
	}
	return in.stop(func(s *seat) bool { return !s.hasLease(now) })
}

// StopAll gives the running jobs that have not been told to stop.
func (in *Inbox) StopAll() []*Job {
	return in.stop(func(*seat) bool { return true })
}

func (in *Inbox) stop(mustStop func(*seat) bool) []*Job {
	var jobs []*Job
	for _, job := range in.running {
		if !job.isStopped && mustStop(job.run.seat) {
			job.isStopped = true
			job.run.seat.active--
			jobs = append(jobs, job)
		}
	}
	return jobs
}

// LapsesAt says when to call StopLapsed. Zero is never.
func (in *Inbox) LapsesAt() time.Time {
	var at time.Time
	for _, seat := range in.seats {
		if seat.active > 0 {
			at = Earliest(at, seat.deadline)
		}
	}
	return at
}

// Close starts nothing more. Once what runs is finished and confirmed, the inbox leaves its seats.
func (in *Inbox) Close() {
	in.isClosing = true
	in.giveBackAll(func(*run) bool { return true })
}

// HasLeft says whether a closed inbox has nothing more to send.
func (in *Inbox) HasLeft() bool {
	return in.isClosing && len(in.seats) == 0
}

// IsSettled says whether nothing runs, and no verdict can still be confirmed.
func (in *Inbox) IsSettled() bool {
	for _, seat := range in.seats {
		if len(seat.open) > 0 || seat.state != ended && !seat.holdsNothing() {
			return false
		}
	}
	return true
}

func (in *Inbox) giveBackAll(isUnwanted func(*run) bool) {
	for _, queue := range []*[]*run{&in.resumed, &in.waiting, &in.blocked, &in.loners} {
		in.giveBack(queue, isUnwanted)
	}
}

func (in *Inbox) giveBack(queue *[]*run, isUnwanted func(*run) bool) {
	*queue = slices.DeleteFunc(*queue, func(r *run) bool {
		if !isUnwanted(r) {
			return false
		}
		in.waitingBytes -= r.bytes
		r.seat.giveBack(r.jobs)
		return true
	})
}

// sweep gives back what has waited too long, and forgets idle seats.
func (in *Inbox) sweep(now time.Time) {
	in.nextSweepAt = now.Add(staleAfter / 4)
	isStale := func(r *run) bool { return now.Sub(r.waitsSince) >= staleAfter }
	if slices.ContainsFunc(in.waiting, isStale) {
		// The younger ones go too, or they would run first.
		in.giveBack(&in.waiting, func(*run) bool { return true })
		in.pace.recordTime = 0
	}
	in.giveBack(&in.resumed, isStale)
	if len(in.loners) > 1 {
		// The first waits for others to finish, and would have to on any reader.
		first := in.loners[0]
		in.giveBack(&in.loners, func(r *run) bool { return r != first && isStale(r) })
	}
	for id, seat := range in.seats {
		if seat.isForgotten(now) {
			delete(in.seats, id)
		}
	}
}

// NextRequest gives what to send now, or nil.
func (in *Inbox) NextRequest(now time.Time) *pb.ReadRequest {
	in.isGathering = !in.isClosing && in.pace.isStocked(in.heldRuns()) && now.Sub(in.lastSentAt) < gatherFor
	if in.isGathering {
		return nil
	}
	if !now.Before(in.nextSweepAt) {
		in.sweep(now)
	}
	if len(in.loners) > 0 && len(in.running) == 0 && in.loners[0].announced == 0 {
		loner := in.loners[0]
		loner.announced = loner.seat.announce(loner.jobs[0])
	}

	var seats []*pb.SeatRequest
	for id, seat := range in.seats {
		request := seat.nextRequest(now, in.isClosing)
		if request == nil {
			continue
		}
		if request.GetLeave() != nil {
			delete(in.seats, id)
		}
		seats = append(seats, request)
		if len(seats) == seatsInRequest || len(request.GetReport().GetClaims()) > 0 {
			break
		}
	}
	wantsMore := !in.isClosing && len(in.loners) == 0 && !in.lonerRuns
	credit := in.pace.topUp(in.heldRuns(), in.waitingBytes, wantsMore)
	if credit == nil && seats == nil {
		return nil
	}
	in.lastSentAt = now
	return &pb.ReadRequest{Credit: credit, Seats: seats}
}

func (in *Inbox) heldRuns() int {
	return len(in.running) + len(in.resumed) + len(in.waiting)
}

// RequestDueAt says when to call NextRequest again, after it gave nil, if nothing else happens. Zero is never.
func (in *Inbox) RequestDueAt() time.Time {
	if in.isGathering {
		return in.lastSentAt.Add(gatherFor)
	}
	var at time.Time
	if len(in.resumed) > 0 || len(in.waiting) > 0 || len(in.loners) > 1 {
		at = in.nextSweepAt
	}
	for _, seat := range in.seats {
		at = Earliest(at, seat.renewalDueAt())
	}
	return at
}

// Earliest takes a zero time for never.
func Earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
