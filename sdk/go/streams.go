package weirgate

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"weirgate.invalid/sdk/go/internal/pb"
)

const (
	maxRecordBytes = 4 << 20
	// Records are sent in requests of about this size.
	requestBytes = 1 << 20
)

// CreateStream makes a stream. It fails with [ErrStreamExists] if there is one of that name.
func (c *Client) CreateStream(ctx context.Context, stream string, partitions int) error {
	var args arguments
	request := &pb.CreateStreamRequest{Stream: stream, Partitions: args.count("the number of partitions", &partitions)}
	if args.err != nil {
		return args.err
	}
	return c.ask(ctx, "Streams/CreateStream", request, &pb.Stream{})
}

// Produced says what [Client.Produce] wrote.
type Produced struct {
	Records int
	Mark    string // Names the last record written to each partition. [Bound] takes it.
}

// Produce writes records in order, and returns once all are durable. On the embedded log, a missing stream is made.
//
// Their sizes are checked first, and they are then sent about a megabyte at a time. Any failure after the first of those
// is [ErrPartlyWritten], and the result counts the records that are known to be written. Part of the request that
// failed may have been written too. After [ErrInterrupted] the first megabyte may have been written, and sending it
// again can write it twice.
func (c *Client) Produce(ctx context.Context, stream string, records ...NewRecord) (Produced, error) {
	for _, record := range records {
		if size := record.size(); size > maxRecordBytes {
			return Produced{}, errorf(ErrTooLarge, "a record of %d bytes is over the limit of 4MiB; split it, or store it elsewhere and send a link", size)
		}
	}
	written, mark := 0, mark{}
	for written < len(records) {
		request, response := &pb.ProduceRequest{Stream: stream, Create: true}, &pb.ProduceResponse{}
		for next, bytes := written, 0; next < len(records) && bytes < requestBytes; next++ {
			request.Records = append(request.Records, records[next].encode())
			bytes += records[next].size() + 32
		}
		if err := c.ask(ctx, "Streams/Produce", request, response); err != nil {
			if failure, ok := errors.AsType[*Error](err); ok && written > 0 {
				err = partlyWritten(written, failure)
			}
			return Produced{written, mark.String()}, err
		}
		written += len(request.Records)
		mark.add(response.Mark)
	}
	return Produced{written, mark.String()}, nil
}

// partlyWritten does not wrap failure itself, since a program that found [ErrUnavailable] would send everything again.
func partlyWritten(written int, failure *Error) error {
	advice := "Send only the rest"
	if failure.Reason == ErrInterrupted || failure.Reason == ErrPartlyWritten {
		advice += ", of which some may have been written too"
	}
	message := fmt.Sprintf("the first %d records were written, and then came %s: %v. %s", written, failure.Reason, failure, advice)
	return &Error{Reason: ErrPartlyWritten, message: message, cause: failure.cause}
}

// A mark has the last offset of each STREAM@ID:PARTITION.
type mark map[string]uint64

func (m mark) add(text string) {
	for part := range strings.SplitSeq(text, ",") {
		colon := strings.LastIndexByte(part, ':')
		if offset, err := strconv.ParseUint(part[colon+1:], 10, 64); colon >= 0 && err == nil {
			m[part[:colon]] = max(m[part[:colon]], offset)
		}
	}
}

func (m mark) String() string {
	var parts []string
	for _, place := range slices.Sorted(maps.Keys(m)) {
		parts = append(parts, fmt.Sprintf("%s:%d", place, m[place]))
	}
	return strings.Join(parts, ",")
}
