package main

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	weirgate "weirgate.invalid/sdk/go"
)

type newRecord struct {
	Key, Value []byte
	Headers    []header
	Timestamp  *int64
}

type header weirgate.Header

func (h *header) UnmarshalJSON(text []byte) error {
	return json.Unmarshal(text, &[]any{&h.Name, &h.Value})
}

func describe(record weirgate.Record) object {
	headers := [][]any{}
	for _, header := range record.Headers {
		headers = append(headers, []any{header.Name, header.Value})
	}
	return object{
		"stream": record.Stream, "partition": record.Partition, "offset": record.Offset, "timestamp": record.Timestamp.UnixMilli(),
		"key": record.Key, "value": record.Value, "headers": headers, "attempt": record.Attempt, "redriven": record.Redriven,
	}
}

func createStream(ctx context.Context, client *weirgate.Client, order order) (object, error) {
	return object{}, client.CreateStream(ctx, order.Stream, order.Partitions)
}

func produce(ctx context.Context, client *weirgate.Client, order order) (object, error) {
	var records []weirgate.NewRecord
	for _, given := range order.Records {
		record := weirgate.NewRecord{Key: given.Key, Value: given.Value}
		for _, header := range given.Headers {
			record.Headers = append(record.Headers, weirgate.Header(header))
		}
		if given.Timestamp != nil {
			record.Timestamp = time.UnixMilli(*given.Timestamp)
		}
		records = append(records, record)
	}
	produced, err := client.Produce(ctx, order.Stream, records...)
	return object{"records": produced.Records, "mark": produced.Mark}, err
}

func subscribe(ctx context.Context, client *weirgate.Client, order order) (object, error) {
	options := weirgate.SubscribeOptions{From: order.From, Partition: order.Partition, Key: order.Key, Drain: order.Drain, Cursor: order.Cursor}
	subscription, err := client.Subscribe(ctx, order.Stream, options)
	if err != nil {
		return nil, err
	}
	defer subscription.Close()
	for record, err := range subscription.Records() {
		if err != nil {
			return nil, err
		}
		write(object{"record": describe(record)})
		if read[reply]().Stop {
			subscription.Finish()
			break
		}
	}
	return object{}, subscription.Close()
}

func cursor(ctx context.Context, client *weirgate.Client, order order) (object, error) {
	cursor := weirgate.Cursor{Stream: order.Stream, ID: order.ID, Partition: order.Partition}
	switch order.Action {
	case "set":
		offset, err := client.SetCursor(ctx, cursor, order.Offset)
		return object{"offset": offset}, err
	case "get":
		offset, exists, err := client.GetCursor(ctx, cursor)
		if !exists {
			return object{"offset": nil}, err
		}
		return object{"offset": offset}, err
	case "delete":
		return object{"offset": nil}, client.DeleteCursor(ctx, cursor)
	default:
		return nil, fmt.Errorf("there is no action %q", order.Action)
	}
}
