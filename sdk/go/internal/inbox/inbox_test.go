package inbox

import (
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"weirgate.invalid/sdk/go/internal/pb"
)

func TestRunsGoSideBySideAndTheirRecordsInTurn(t *testing.T) {
	o := seated(t, 3)
	o.grants(0, 7, 7, 0, 0, 8)
	jobs := o.starts(0, 2, 3)
	o.acks(jobs[0])
	o.starts(1)
	o.acks(jobs[1])
	o.starts(4)
	o.hears(`verdicts {sequence: 2 acks: [0, 2]}`)
}

func TestAFailureEndsItsRun(t *testing.T) {
	o := seated(t, 1)
	o.grants(0, 7, 7)
	o.Finish(o.now, o.starts(0)[0], time.Second, &pb.Failure{Error: "no"})
	o.starts()
	o.hears(`verdicts {sequence: 2 failures {offset: 0 error: "no"}}`)
	o.says(`confirm {sequence: 2 lease_ms: 3000}`)
	if !o.IsSettled() {
		t.Fatal("the rest of the run is still held")
	}
}

func TestALeaseCountsFromWhenItsBatchWasFirstSent(t *testing.T) {
	o := seated(t, 1)
	o.grants(0, 7)
	job := o.starts(0)[0]
	o.hears()
	if due := o.RequestDueAt().Sub(o.now); due != time.Second {
		t.Fatalf("the renewal is due in %v", due)
	}
	o.passes(1000)
	o.hears(`verdicts {sequence: 2}`)
	o.passes(500)
	o.reconnects()
	o.says(`recall {applied: 1}`)
	o.hears(`report {epoch: 1 batches {sequence: 2} batches {sequence: 3} claims {offset: 0 key_id: 7}}`)
	o.passes(500)
	o.says(`confirm {sequence: 2 lease_ms: 3000}`)
	if left := o.LapsesAt().Sub(o.now); left != 1700*time.Millisecond {
		t.Fatalf("the lease lapses in %v", left)
	}
	o.passes(1699)
	o.stops()
	o.passes(1)
	o.stops(job)
	o.stops()
}

func TestAStoppedJobGoesBackUntriedWhateverItSays(t *testing.T) {
	o := seated(t, 1)
	o.grants(0, 7, 7)
	job := o.starts(0)[0]
	o.passes(2700)
	o.stops(job)
	o.acks(job)
	o.starts()
	o.hears(`verdicts {sequence: 2 untried: [0, 1]}`)
}

func TestNothingStartsWithoutALease(t *testing.T) {
	o := seated(t, 1)
	o.passes(2700)
	o.grants(0, 7)
	o.starts()
	o.hears(`verdicts {sequence: 2}`)
	o.says(`confirm {sequence: 2 lease_ms: 3000}`)
	o.starts(0)
}

func TestAKeyWaitsForAHandlerThatOutlivedItsSeat(t *testing.T) {
	for _, keyID := range []uint64{7, 0} {
		o := seated(t, 2)
		o.grants(0, keyID)
		late := o.starts(0)[0]
		o.passes(3000)
		o.stops(late)
		o.says(`ended {}`)
		o.offerSeat()
		o.grants(0, keyID)
		o.starts()
		o.passes(600)
		o.hears()
		o.hasCredit(1)
		o.acks(late)
		o.hears(`leave {}`)
		o.starts(0)
	}
}

func TestUnconfirmedVerdictsAreReportedToANewOwner(t *testing.T) {
	o := seated(t, 4)
	o.grants(0, 5, 6, 7, 8)
	jobs := o.starts(0, 1, 2, 3)
	o.acks(jobs[0])
	o.hears(`verdicts {sequence: 2 acks: 0}`)
	o.acks(jobs[1])
	o.hears(`verdicts {sequence: 3 acks: 1}`)
	o.says(`confirm {sequence: 2 lease_ms: 3000}`)

	o.reconnects()
	o.acks(jobs[2])
	o.hears(`verdicts {sequence: 0}`)
	o.hasCredit(3)
	o.epoch = 2
	o.says(`recall {applied: 2}`)
	o.hears(`report {epoch: 2 batches {sequence: 3 acks: 1} batches {sequence: 4 acks: 2}
		claims {offset: 1 key_id: 6 settled_in: 3} claims {offset: 2 key_id: 7 settled_in: 4} claims {offset: 3 key_id: 8}}`)
}

func TestWhatAnOlderOwnerSaysIsDroppedButUsesCredit(t *testing.T) {
	o := seated(t, 2)
	o.epoch = 2
	o.says(`recall {applied: 1}`)
	o.hears(`report {epoch: 2 batches {sequence: 2}}`)
	o.epoch = 1
	o.grants(0, 7)
	o.says(`ended {}`)
	o.starts()
	o.hears()
	o.hasCredit(2)
}

func TestAnEndedSeatIsLeftOnceNothingOfItRuns(t *testing.T) {
	o := seated(t, 1)
	o.grants(0, 7, 7, 8)
	job := o.starts(0)[0]
	o.says(`ended {}`)
	o.hears()
	o.acks(job)
	o.starts()
	o.hears(`leave {}`)
}

func TestAForgottenSeatGoesOnFromWhatTheOwnerApplied(t *testing.T) {
	o := seated(t, 1)
	o.passes(61_000)
	o.hears()
	o.reconnects()
	o.hears()
	o.says(`recall {applied: 41}`)
	o.hears(`report {epoch: 1 batches {sequence: 42}}`)
}

func TestAGrantToAnUnknownSeatIsAnsweredByLeaving(t *testing.T) {
	o := seated(t, 1)
	o.seat++
	o.grants(0, 7)
	o.starts()
	o.hears(`leave {}`)
}

func TestWhatWaitsTooLongIsGivenBack(t *testing.T) {
	o := seated(t, 1)
	o.grants(0, 7, 8)
	o.starts(0)
	o.passes(300)
	o.grants(2, 9)
	o.hears()
	o.passes(200)
	o.hears(`verdicts {sequence: 2 untried: [1, 2]}`)
}

func TestASuspectRunsAloneOnceThatIsConfirmed(t *testing.T) {
	o := seated(t, 4)
	o.grants(0, 7)
	earlier := o.starts(0)[0]
	o.says(`grant {records {offset: 1} records {offset: 2} key_ids: [8, 9] notes {index: 0 attempt: 3 alone: true}}`)
	o.starts()
	o.hears()
	o.acks(earlier)
	o.hears(`verdicts {sequence: 2 acks: 0 starting: 1}`)
	o.starts()
	o.says(`confirm {sequence: 2 lease_ms: 3000}`)
	suspect := o.starts(1)[0]
	if suspect.Attempt != 3 {
		t.Fatalf("it is attempt %d", suspect.Attempt)
	}
	o.acks(suspect)
	o.starts(2)
}

func TestClosingLeavesOnlyAfterTheLastVerdictIsConfirmed(t *testing.T) {
	o := seated(t, 1)
	o.grants(0, 7, 7, 8)
	job := o.starts(0)[0]
	o.Close()
	o.grants(3, 9)
	o.acks(job)
	o.starts()
	o.hears(`verdicts {sequence: 2 acks: 0 untried: [2, 3, 1]}`)
	o.hasCredit(0)
	if o.IsSettled() || o.HasLeft() {
		t.Fatal("it does not wait for the confirmation")
	}
	o.says(`confirm {sequence: 2 lease_ms: 3000}`)
	o.hears(`leave {}`)
	if !o.HasLeft() {
		t.Fatal("it has not left")
	}
}

func TestCreditFollowsTheHandlersSpeed(t *testing.T) {
	for took, runs := range map[time.Duration]int64{time.Second: 2, time.Millisecond: 42, 0: 5002} {
		o := seated(t, 2)
		o.grants(0, 7)
		job := o.starts(0)[0]
		o.Finish(o.now, job, took, nil)
		o.listen()
		o.hasCredit(runs)
	}
}

func TestVerdictsForASilentOwnerComeInBoundedBatches(t *testing.T) {
	const records = 2000
	o := seated(t, 1)
	failures := 0
	count := func() (batches int) {
		for _, request := range o.listen() {
			if size := proto.Size(request); size > 2*batchBytes {
				t.Fatalf("a batch has %d bytes", size)
			}
			batches++
			failures += len(request.GetVerdicts().Failures)
		}
		return batches
	}
	sent := 0
	for offset := range uint64(records) {
		o.grants(offset, 0)
		o.Finish(o.now, o.starts(offset)[0], time.Second, &pb.Failure{Error: strings.Repeat("x", 1000)})
		sent += count()
	}
	if sent != maxUnconfirmed {
		t.Fatalf("%d batches were sent unconfirmed", sent)
	}
	o.says(`confirm {sequence: 65 lease_ms: 3000}`)
	if count(); failures != records {
		t.Fatalf("%d failures were sent", failures)
	}
}

func TestALonerWhoseKeyIsWithAnAbandonedJobHoldsUpNoOtherAndStillRunsAlone(t *testing.T) {
	o := seated(t, 2)
	o.timeout = time.Second
	o.grants(0, 7)
	hung := o.starts(0)[0]
	o.passes(1000)
	o.AbandonOverdue(o.now)
	o.hears(`verdicts {sequence: 2 failures {kind: FAILURE_KIND_CRASH error: "the handler gave no answer within the timeout of 1s"}}`)
	o.says(`grant {records {offset: 0} records {offset: 1} key_ids: [7, 8] notes {index: 0 attempt: 2 alone: true}}`)
	other := o.starts(1)[0]

	o.abandoned.Remove(hung)
	o.acks(other)
	o.starts()
	o.hears(`verdicts {sequence: 3 acks: 1 starting: 0}`)
	o.says(`confirm {sequence: 3 lease_ms: 3000}`)
	o.starts(0)
}

func TestAPauseTakesBackTheGrantsSoFarAndNotLaterOnes(t *testing.T) {
	o := seated(t, 1)
	o.grants(0, 7, 7, 8)
	job := o.starts(0)[0]
	o.says(`give_back {}`)
	o.acks(job)
	o.starts()
	o.hears(`verdicts {sequence: 2 acks: [0] untried: [2, 1]}`)
	o.grants(1, 7)
	o.starts(1)
}

func TestARetryDoesNotOvertakeUntriedRecords(t *testing.T) {
	o := seated(t, 3)
	o.grants(5, 7, 8)
	o.says(`grant {records {offset: 0} key_ids: 9 notes {index: 0 attempt: 2}}`)
	o.starts(5, 6, 0)
}
