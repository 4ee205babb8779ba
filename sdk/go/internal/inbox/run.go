package inbox

import (
	"time"

	"weirgate.invalid/sdk/go/internal/pb"
)

// A Job is one granted record.
type Job struct {
	Partition uint32
	Record    *pb.Record
	Attempt   uint32
	Redriven  bool

	run       *run
	isAlone   bool
	isStopped bool
}

// A key names what must run one at a time. A record that is in no order is a key by itself.
type key struct {
	partition  uint32
	id, offset uint64
}

// A run is records of one key that were granted together.
type run struct {
	seat *seat
	key  key
	jobs []*Job // Those that have no verdict.

	waitsSince time.Time
	startedAt  time.Time // This is when its running job began.
	bytes      int64     // The credit that it uses, until it starts.
	announced  uint64    // For one that must run alone, the batch that says so.

	isWithdrawn bool // A seek or a pause has taken it back, so no more of it may start.
}

func runsOf(now time.Time, seat *seat, grant *pb.Grant) []*run {
	jobs := make([]*Job, len(grant.Records))
	for i, record := range grant.Records {
		jobs[i] = &Job{Partition: seat.partition, Record: record, Attempt: 1}
	}
	for _, note := range grant.Notes {
		if int(note.Index) < len(jobs) {
			job := jobs[note.Index]
			job.Attempt = note.Attempt
			job.Redriven = note.Redriven
			job.isAlone = note.Alone
		}
	}
	var runs []*run
	for i, job := range jobs {
		key := key{partition: seat.partition, offset: job.Record.Offset}
		if i < len(grant.KeyIds) && grant.KeyIds[i] != 0 {
			key.id, key.offset = grant.KeyIds[i], 0
		}
		if i == 0 || key != runs[len(runs)-1].key {
			runs = append(runs, &run{seat: seat, key: key, waitsSince: now})
		}
		job.run = runs[len(runs)-1]
		job.run.jobs = append(job.run.jobs, job)
		job.run.bytes += int64(grant.Bytes) / int64(len(jobs))
	}
	return runs
}
