package weirgate

import (
	"time"

	"weirgate.invalid/sdk/go/internal/pb"
)

// A NewRecord is a record to write. A nil key or value is null, which differs from empty.
type NewRecord struct {
	Key       []byte // Records with one key go to one partition, and run in order.
	Value     []byte
	Headers   []Header
	Timestamp time.Time // Kept to the millisecond. Zero is the time when the server takes it.
}

// A Record is a record that was read. A nil key or value is null, which differs from empty.
// Its bytes are the caller's to keep.
type Record struct {
	Stream    string
	Partition int
	Offset    int64
	Timestamp time.Time
	Key       []byte
	Value     []byte
	Headers   []Header
	// Attempt counts from 1, and takes in every failure, even those in an outage, which use up no attempts.
	// Outside a group it is always 1.
	Attempt int
	// Redriven says that it was a dead letter and has been redriven. Later records of its key may then have run before it.
	Redriven bool
}

// A Header is a named value of a record. Headers keep their order, and a name may repeat.
type Header struct {
	Name  string
	Value []byte
}

// size is what counts against the limit.
func (r NewRecord) size() int {
	size := len(r.Key) + len(r.Value)
	for _, header := range r.Headers {
		size += 8 + len(header.Name) + len(header.Value)
	}
	return size
}

func (r NewRecord) encode() *pb.Record {
	record := &pb.Record{Key: r.Key, Value: r.Value}
	if !r.Timestamp.IsZero() {
		record.Timestamp = new(r.Timestamp.UnixMilli())
	}
	for _, header := range r.Headers {
		record.Headers = append(record.Headers, &pb.Header{Name: header.Name, Value: header.Value})
	}
	return record
}

func decodeRecord(stream string, partition, attempt uint32, stored *pb.Record) Record {
	record := Record{
		Stream:    stream,
		Partition: int(partition),
		Offset:    int64(stored.Offset),
		Timestamp: timeOf(stored.Timestamp),
		Key:       stored.Key,
		Value:     stored.Value,
		Attempt:   int(attempt),
	}
	for _, header := range stored.Headers {
		record.Headers = append(record.Headers, Header{header.Name, header.Value})
	}
	return record
}
