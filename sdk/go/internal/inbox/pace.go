package inbox

import (
	"time"

	"weirgate.invalid/sdk/go/internal/pb"
)

const (
	// Enough work is kept in hand to cover a round trip of this long.
	roundTrip = 5 * time.Millisecond
	// Records this quick get more in hand, so that their verdicts can be gathered and cost fewer commits.
	quickRecord    = 3 * time.Millisecond
	quickRoundTrip = 20 * time.Millisecond
	// A run should last about this long: far more than a round trip, and too short to unbalance readers.
	runTime = 100 * time.Millisecond
	// Records are handed out one at a time, so however quick the handlers are, each takes about this long.
	handOverTime = 4 * time.Microsecond

	maxRunsAhead    = 16384
	maxRunLength    = 4096
	maxWaitingBytes = 4 << 20
)

// A pace sizes a reader's credit by how fast it has been, so that it holds only what it can start soon.
type pace struct {
	concurrency int
	// Recent means. While recordTime is zero, records are taken to be slow.
	recordTime time.Duration
	runLength  float64
	given      credit // What the server may still send.
}

type credit struct {
	runs, bytes, runLength int64
}

func (p *pace) timed(took time.Duration) {
	took = max(took, time.Duration(p.concurrency)*handOverTime)
	if p.recordTime == 0 {
		p.recordTime = took
	}
	p.recordTime += (took - p.recordTime) / 16
}

func (p *pace) granted(runs int, grant *pb.Grant) {
	p.given.runs -= int64(runs)
	p.given.bytes -= int64(grant.Bytes)
	p.runLength += (float64(len(grant.Records))/float64(max(runs, 1)) - p.runLength) / 4
}

func (p *pace) isQuick() bool {
	return p.recordTime > 0 && p.recordTime < quickRecord
}

func (p *pace) runsAhead() int {
	if p.recordTime == 0 {
		return 0
	}
	cover := roundTrip
	if p.isQuick() {
		cover = quickRoundTrip
	}
	return int(min(float64(cover)*float64(p.concurrency)/(float64(p.recordTime)*max(p.runLength, 1)), maxRunsAhead))
}

// isStocked says whether the handlers have enough for the next few milliseconds.
func (p *pace) isStocked(heldRuns int) bool {
	return p.isQuick() && heldRuns > p.concurrency+p.runsAhead()*3/4
}

// topUp gives the change of credit that is due, or nil.
func (p *pace) topUp(heldRuns int, waitingBytes int64, wantsMore bool) *pb.Credit {
	wanted := credit{bytes: max(maxWaitingBytes-waitingBytes, 0), runLength: 1}
	if wantsMore {
		wanted.runs = int64(max(p.concurrency+p.runsAhead()-heldRuns, 0))
	}
	if p.recordTime > 0 {
		wanted.runLength = min(max(int64(runTime/p.recordTime), 1), maxRunLength)
	}
	given := p.given
	if given == wanted {
		return nil
	}
	p.given = wanted
	return &pb.Credit{Runs: wanted.runs - given.runs, Bytes: wanted.bytes - given.bytes, RunLength: uint32(wanted.runLength)}
}
