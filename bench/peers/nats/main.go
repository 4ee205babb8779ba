// Command nats-peer is JetStream's side of the benchmarks. It answers each JSON line of its input with one JSON line.
package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// A run that makes no progress for this long has failed.
const patience = time.Minute

type request struct {
	Do      string
	Server  string
	Stream  string
	Group   string
	Records int
	Bytes   int
	Held    bool
	Pending int
}

type answer map[string]any

func main() {
	input, output := bufio.NewScanner(os.Stdin), json.NewEncoder(os.Stdout)
	for input.Scan() {
		reply, err := serve(context.Background(), input.Bytes())
		if err != nil {
			reply = answer{"error": err.Error()}
		}
		if err := output.Encode(reply); err != nil {
			log.Fatal(err)
		}
	}
	if err := input.Err(); err != nil {
		log.Fatal(err)
	}
}

func serve(ctx context.Context, line []byte) (answer, error) {
	var asked request
	if err := json.Unmarshal(line, &asked); err != nil {
		return nil, err
	}
	// The client would fall back to its default address.
	if asked.Server == "" {
		return nil, errors.New("the request names no server")
	}
	connection, err := nats.Connect(asked.Server, nats.NoReconnect())
	if err != nil {
		return nil, err
	}
	defer connection.Close()
	js, err := jetstream.New(connection, jetstream.WithDefaultTimeout(patience))
	if err != nil {
		return nil, err
	}
	switch asked.Do {
	case "fill":
		return answer{}, fill(ctx, js, asked)
	case "work":
		return work(ctx, js, asked)
	case "held":
		return holdKey(ctx, js, asked)
	case "version":
		return answer{"version": connection.ConnectedServerVersion()}, nil
	}
	return nil, fmt.Errorf("cannot do %q", asked.Do)
}
