package inbox

import (
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	"weirgate.invalid/sdk/go/internal/pb"
)

// An owner plays the server, and the clock, to one inbox. Its messages are in protobuf's text form.
type owner struct {
	*testing.T
	*Inbox
	now         time.Time
	seat, epoch uint64
	credit      int64 // In runs.
}

// seated gives an inbox whose first batch is confirmed, with a lease of 3 seconds that is usable for 2.7.
func seated(t *testing.T, concurrency int) *owner {
	o := &owner{T: t, Inbox: New(concurrency, time.Minute, &Abandoned{}), now: time.Unix(1, 0), epoch: 1}
	o.Connected()
	o.offerSeat()
	return o
}

func (o *owner) offerSeat() {
	o.Helper()
	o.seat++
	o.says(`recall {}`)
	o.hears(`report {epoch: 1 batches {sequence: 1}}`)
	o.says(`confirm {sequence: 1 lease_ms: 3000}`)
}

func (o *owner) parse(text string, message proto.Message) {
	o.Helper()
	if err := prototext.Unmarshal([]byte(text), message); err != nil {
		o.Fatal(err)
	}
}

func (o *owner) says(text string) {
	o.Helper()
	response := &pb.SeatResponse{}
	o.parse(text, response)
	response.Seat, response.Epoch = o.seat, o.epoch
	o.Receive(o.now, response)
}

// grants gives a record for each key id, at offsets from first on.
func (o *owner) grants(first uint64, keyIDs ...uint64) {
	grant := &pb.Grant{KeyIds: keyIDs}
	for i, id := range keyIDs {
		grant.Records = append(grant.Records, &pb.Record{Offset: first + uint64(i)})
		if i == 0 || id == 0 || id != keyIDs[i-1] {
			o.credit--
		}
	}
	o.Receive(o.now, &pb.SeatResponse{Seat: o.seat, Epoch: o.epoch, Message: &pb.SeatResponse_Grant{Grant: grant}})
}

func (o *owner) listen() []*pb.SeatRequest {
	var heard []*pb.SeatRequest
	for request := o.NextRequest(o.now); request != nil; request = o.NextRequest(o.now) {
		o.credit += request.Credit.GetRuns()
		heard = append(heard, request.Seats...)
	}
	return heard
}

// hears checks all that the inbox has to say of its seats, whichever they are.
func (o *owner) hears(texts ...string) {
	o.Helper()
	heard := o.listen()
	matches := func(got *pb.SeatRequest, text string) bool {
		want := &pb.SeatRequest{}
		o.parse(text, want)
		want.Seat = got.Seat
		return proto.Equal(got, want)
	}
	if !slices.EqualFunc(heard, texts, matches) {
		o.Fatalf("heard %v, want %q", heard, texts)
	}
}

// starts checks all that can start now.
func (o *owner) starts(offsets ...uint64) []*Job {
	o.Helper()
	var jobs []*Job
	var started []uint64
	for job := o.Start(o.now); job != nil; job = o.Start(o.now) {
		jobs, started = append(jobs, job), append(started, job.Record.Offset)
	}
	if !slices.Equal(started, offsets) {
		o.Fatalf("started %v, want %v", started, offsets)
	}
	return jobs
}

func (o *owner) stops(jobs ...*Job) {
	o.Helper()
	if stopped := o.StopLapsed(o.now); !slices.Equal(stopped, jobs) {
		o.Fatalf("stopped %v, want %v", stopped, jobs)
	}
}

func (o *owner) hasCredit(runs int64) {
	o.Helper()
	if o.credit != runs {
		o.Fatalf("the credit is %d runs, want %d", o.credit, runs)
	}
}

func (o *owner) passes(millis time.Duration) {
	o.now = o.now.Add(millis * time.Millisecond)
}

// acks takes long enough that the inbox keeps no stock.
func (o *owner) acks(job *Job) {
	o.passes(50)
	o.Finish(o.now, job, 50*time.Millisecond, nil)
}

func (o *owner) reconnects() {
	o.credit = 0
	o.Connected()
}
