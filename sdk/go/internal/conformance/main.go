// Conformance is the Go driver of the suite in sdk/conformance, whose README gives the protocol.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"sync"

	weirgate "weirgate.invalid/sdk/go"
)

type object = map[string]any

// An order is the first line of input.
type order struct {
	Op, Servers, Stream, From string
	Token                     *string
	TLSCA                     *string `json:"tls_ca"`
	Drain                     bool
	Partition                 *int

	Partitions int
	Records    []newRecord

	Group       string
	Concurrency int
	Order       weirgate.Order
	OnFailure   weirgate.OnFailure `json:"on_failure"`
	Attempts    *int
	BackoffMs   *int64 `json:"backoff_ms"`
	LeaseMs     int64  `json:"lease_ms"`
	TimeoutMs   int64  `json:"timeout_ms"`

	Key        []byte
	Cursor     string
	ID, Action string
	Offset     int64

	SQL, Table, After string
	Params            []json.RawMessage
	Keys              [][]byte
	StalenessMs       *int64 `json:"staleness_ms"`
	MaxLag            *int   `json:"max_lag"`
	WaitMs            *int64 `json:"wait_ms"`
}

// A reply is any later line.
type reply struct {
	ID             int
	Verdict, Error string
	DelayMs        *int64 `json:"delay_ms"`
	Stop           bool
}

var operations = map[string]func(context.Context, *weirgate.Client, order) (object, error){
	"create_stream": createStream,
	"produce":       produce,
	"work":          work,
	"subscribe":     subscribe,
	"cursor":        cursor,
	"sql":           query,
	"get":           lookup,
}

var (
	input      = json.NewDecoder(os.Stdin)
	outputTurn sync.Mutex
)

func main() {
	result, err := run(read[order]())
	if failure, ok := errors.AsType[*weirgate.Error](err); ok {
		write(describeFailure(failure, result))
	} else if err != nil {
		log.Fatal(err)
	} else {
		write(object{"done": result})
	}
}

// describeFailure takes the result that came beside the error.
func describeFailure(failure *weirgate.Error, result object) object {
	described := object{"error": failure.Error(), "reason": failure.Reason}
	switch failure.Reason {
	case weirgate.ErrPartlyWritten:
		described["written"] = result["records"]
	case weirgate.ErrUnfinished:
		described["drained"] = result
	}
	return described
}

func run(order order) (object, error) {
	operation := operations[order.Op]
	if operation == nil {
		return nil, fmt.Errorf("there is no operation %q", order.Op)
	}
	var options []weirgate.Option
	if order.Token != nil {
		options = append(options, weirgate.WithToken(*order.Token))
	}
	if order.TLSCA != nil {
		options = append(options, weirgate.WithTLSCA(*order.TLSCA))
	}
	client, err := weirgate.NewClient(order.Servers, options...)
	if err != nil {
		return nil, err
	}
	defer client.Close()
	return operation(context.Background(), client, order)
}

func read[Line any]() (line Line) {
	if err := input.Decode(&line); err != nil {
		log.Fatalf("the next line cannot be read: %v", err)
	}
	return line
}

func write(line object) {
	outputTurn.Lock()
	defer outputTurn.Unlock()
	if err := json.NewEncoder(os.Stdout).Encode(line); err != nil {
		log.Fatalf("a line cannot be written: %v", err)
	}
}
