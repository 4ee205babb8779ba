package weirgate

import (
	"context"
	"io"
	"iter"
	"strings"
	"time"

	"weirgate.invalid/sdk/go/internal/pb"
)

// Query takes in this much of an answer before it returns. Once a row is yielded the query cannot be run again,
// since another run may have other rows, or another order.
const readAheadBytes = 64 << 20

// QueryOptions has what goes with a query's text.
type QueryOptions struct {
	// Params are for $1, $2 and so on. Each must be a string, a number, a boolean or null once it is JSON,
	// or a [16]byte, which is a UUID.
	Params  []any
	Bound   Bound
	Timeout time.Duration // How long the server lets it run. Zero is 5 minutes.
}

// A Column is one column of an answer.
type Column struct {
	Name string
	Type string // As in SQL, such as "DECIMAL(12,2)".
}

// An Answer gives the rows of a query. It is for one goroutine.
type Answer[Row any] struct {
	Columns   []Column
	Freshness Freshness

	call    *call
	rowType *columnType
	chunks  []string // These rows have come, and have not been yielded. No chunk is empty.
	callErr error    // This is why no more will come. It is io.EOF if the answer is whole.
	err     error    // This is why no more will be yielded.
}

// Query runs SQL, and returns once it has the whole answer, or its first 64 MiB. Range over its rows, or close it.
// Until then, a query that is cut off is run again. The rest of a larger answer is read as you range over it.
//
// Each row is decoded as by [encoding/json.Unmarshal], so Row may be a struct, a map or a [encoding/json.RawMessage].
// A number that is put in an interface is a [encoding/json.Number], which keeps every digit.
//
// A DOUBLE that is not finite becomes an infinity or NaN in a float, and a float64 in an interface.
// A type that decodes itself is given the JSON string "Infinity", "-Infinity" or "NaN".
//
// BYTES can be read into a []byte, a UUID into a [16]byte, and a TIME into a [time.Duration] since midnight.
// In a string or an interface they are text, which for BYTES is hexadecimal.
func Query[Row any](ctx context.Context, client *Client, sql string, options QueryOptions) (*Answer[Row], error) {
	var args arguments
	request := &pb.QueryRequest{Sql: sql, Bound: options.Bound.encode(&args), TimeoutMs: args.millis("Timeout", unlessZero(options.Timeout))}
	if args.err != nil {
		return nil, args.err
	}
	for i, param := range options.Params {
		text, err := encodeParam(param)
		if err != nil {
			return nil, errorf(ErrInvalidArgument, "$%d cannot be written as JSON (%w); give a string, a number, a boolean or nil", i+1, err)
		}
		request.Params = append(request.Params, string(text))
	}
	return withResends(ctx, "Tables/Query", func() (*Answer[Row], error) { return readAhead[Row](ctx, client, request) })
}

// readAhead runs a query once, and takes in the start of its answer.
func readAhead[Row any](ctx context.Context, client *Client, request *pb.QueryRequest) (*Answer[Row], error) {
	first := &pb.QueryResponse{}
	call, err := client.openOnce(ctx, "Tables/Query", request, first)
	if err != nil {
		return nil, err
	}
	answer := &Answer[Row]{Columns: decodeColumns(first.Columns), Freshness: decodeFreshness(first.Freshness), call: call}
	answer.rowType = rowType(answer.Columns)
	answer.keep(first.Rows)
	for bytes := len(first.Rows); answer.callErr == nil && bytes < readAheadBytes; {
		bytes += answer.receive()
	}
	if answer.callErr != nil && answer.callErr != io.EOF {
		call.end()
		return nil, answer.callErr
	}
	return answer, nil
}

// receive takes in one response, and gives the size of its rows.
func (a *Answer[Row]) receive() int {
	response := &pb.QueryResponse{}
	a.callErr = a.call.receive(response)
	a.keep(response.Rows)
	return len(response.Rows)
}

func (a *Answer[Row]) keep(rows string) {
	if rows != "" {
		a.chunks = append(a.chunks, rows)
	}
}

// Rows yields each row once. The answer is whole only if the loop ends with no error. Leaving the loop closes it.
func (a *Answer[Row]) Rows() iter.Seq2[Row, error] {
	return func(yield func(Row, error) bool) {
		defer a.Close()
		for {
			row, err := a.next()
			if err == io.EOF || !yield(row, err) || err != nil {
				return
			}
		}
	}
}

func (a *Answer[Row]) next() (row Row, err error) {
	for a.err == nil && len(a.chunks) == 0 {
		a.err = a.callErr
		if a.err == nil {
			a.receive()
		}
	}
	if a.err != nil {
		return row, a.err
	}
	line, rest, _ := strings.Cut(a.chunks[0], "\n")
	a.chunks[0] = rest
	if rest == "" {
		a.chunks = a.chunks[1:]
	}
	a.err = decodeRow(line, a.rowType, &row)
	return row, a.err
}

// Close stops the query, if it has not ended.
func (a *Answer[Row]) Close() {
	a.call.end()
	a.chunks = nil
	if a.err == nil {
		a.err = errorf(ErrInterrupted, "the answer was closed before its end; run the query again")
	}
}

// Found is what a lookup gives.
type Found[Row any] struct {
	Rows      []*Row // One for each key, in order. It is nil if the key has no row.
	Columns   []Column
	Freshness Freshness
}

// Lookup finds the rows of an upsert table by key, and decodes them as [Query] does.
//
// A key is a record's, and may hold any bytes. With a primary key it is its value; or its values, as a CSV row or a JSON object.
// If the newest record of any of the keys did not fit the table, the call fails with [ErrRejected].
func Lookup[Row any](ctx context.Context, client *Client, table string, bound Bound, keys ...string) (Found[Row], error) {
	var args arguments
	request, response := &pb.LookupRequest{Table: table, Bound: bound.encode(&args)}, &pb.LookupResponse{}
	if args.err != nil {
		return Found[Row]{}, args.err
	}
	for _, key := range keys {
		request.Keys = append(request.Keys, []byte(key))
	}
	if err := client.ask(ctx, "Tables/Lookup", request, response); err != nil {
		return Found[Row]{}, err
	}
	columns := decodeColumns(response.Columns)
	rows, kind := make([]*Row, len(response.Rows)), rowType(columns)
	for i, line := range response.Rows {
		if line == "" {
			continue
		}
		rows[i] = new(Row)
		if err := decodeRow(line, kind, rows[i]); err != nil {
			return Found[Row]{}, err
		}
	}
	return Found[Row]{rows, columns, decodeFreshness(response.Freshness)}, nil
}

func decodeColumns(given []*pb.Column) []Column {
	columns := make([]Column, len(given))
	for i, column := range given {
		columns[i] = Column{column.Name, column.Type}
	}
	return columns
}
