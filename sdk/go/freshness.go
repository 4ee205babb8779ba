package weirgate

import (
	"fmt"
	"math"
	"time"

	"weirgate.invalid/sdk/go/internal/pb"
)

// A Bound says how fresh an answer must be. Each table must meet all that is given, or the call fails with [ErrTooStale].
// The zero value is the table's own setting, which by default is all that was written before the call.
type Bound struct {
	Staleness *time.Duration // All that was written this long before the call must be in the answer; or [AnyStaleness].
	MaxLag    *int           // The most offsets that a table may be behind. Alone, it sets no bound on time.
	After     string         // A mark, from [Produced] or [Freshness], whose records must be in the answer.
	Wait      *time.Duration // How long to wait for all that. Nil is 10 seconds.
}

// AnyStaleness sets no bound on time.
const AnyStaleness time.Duration = math.MaxInt64

// Freshness says how fresh an answer is. With several tables, it is the worst of them. What is not known is nil or a zero time.
type Freshness struct {
	Mark         string         // The last offset of each partition that the answer takes in.
	CompleteAsOf time.Time      // All that was written before this is in the answer.
	Staleness    *time.Duration // How long before the call that was.
	Lag          *int64         // Offsets that have not been read.
	NewestRecord time.Time      // The greatest timestamp that has been read.
	Missing      int64          // Offsets that retention took, or a seek skipped, before they were read.
	Rejected     int64          // This counts the records up to the mark that did not fit, and have not been dismissed.
	Complete     bool           // This is true only if every record up to the mark is in the answer.
	Uncommitted  int64          // Offsets that an open transaction holds back.
	Tables       []string       // What was read, which for an alias is the table that it chose.
	Nodes        []string       // Those whose replicas gave it.
}

func (b Bound) encode(args *arguments) *pb.Bound {
	bound := &pb.Bound{After: b.After, WaitMs: args.millis("Wait", b.Wait)}
	if b.Staleness != nil && *b.Staleness == AnyStaleness {
		bound.Staleness = "any"
	} else if millis := args.millis("Staleness", b.Staleness); millis != nil {
		bound.Staleness = fmt.Sprintf("%dms", *millis)
	}
	if b.MaxLag != nil {
		args.check(*b.MaxLag >= 0, "MaxLag", *b.MaxLag)
		bound.MaxLag = new(uint64(*b.MaxLag))
	}
	return bound
}

func decodeFreshness(given *pb.Freshness) Freshness {
	if given == nil {
		return Freshness{}
	}
	freshness := Freshness{
		Mark:         given.Mark,
		CompleteAsOf: timeOf(given.CompleteAsOf),
		NewestRecord: timeOf(given.NewestRecord),
		Missing:      int64(given.Missing),
		Rejected:     int64(given.Rejected),
		Complete:     given.GetComplete(),
		Uncommitted:  int64(given.Uncommitted),
		Tables:       given.Tables,
		Nodes:        given.Nodes,
	}
	// An older server does not say.
	if given.Complete == nil {
		freshness.Complete = given.Missing == 0
	}
	if given.StalenessMs != nil {
		freshness.Staleness = new(time.Duration(*given.StalenessMs) * time.Millisecond)
	}
	if given.Lag != nil {
		freshness.Lag = new(int64(*given.Lag))
	}
	return freshness
}
