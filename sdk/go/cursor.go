package weirgate

import (
	"context"
	"time"

	"weirgate.invalid/sdk/go/internal/pb"
)

// A Cursor names a position in one partition: the next offset to read. [Client.Subscribe] can keep one for you.
type Cursor struct {
	Stream    string
	ID        string
	Partition *int // Needed if the stream has several.
	// From a set with a TTL on, the cursor is deleted once it has not been set for that long. Zero keeps what it has.
	TTL time.Duration
}

// SetCursor makes a cursor or moves it forward, and gives its value once that is durable. A lower offset changes nothing.
func (c *Client) SetCursor(ctx context.Context, cursor Cursor, offset int64) (int64, error) {
	var args arguments
	request := &pb.SetCursorRequest{
		Stream:    cursor.Stream,
		Id:        cursor.ID,
		Partition: args.count("Partition", cursor.Partition),
		TtlMs:     args.lifetime("TTL", cursor.TTL),
		Offset:    offset,
	}
	if args.err != nil {
		return 0, args.err
	}
	response := &pb.Cursor{}
	err := c.ask(ctx, "Cursors/SetCursor", request, response)
	return response.Offset, err
}

// GetCursor gives a cursor's value, if there is such a cursor.
func (c *Client) GetCursor(ctx context.Context, cursor Cursor) (offset int64, exists bool, err error) {
	response := &pb.Cursor{}
	if err := c.askOfCursor(ctx, "Cursors/GetCursor", cursor, response); err != nil || response.Offset < 0 {
		return 0, false, err
	}
	return response.Offset, true, nil
}

// DeleteCursor deletes a cursor in every partition, unless one is given. It is no error if there is none.
func (c *Client) DeleteCursor(ctx context.Context, cursor Cursor) error {
	return c.askOfCursor(ctx, "Cursors/DeleteCursor", cursor, &pb.DeleteCursorResponse{})
}

func (c *Client) askOfCursor(ctx context.Context, method string, cursor Cursor, response any) error {
	var args arguments
	name := &pb.CursorName{Stream: cursor.Stream, Id: cursor.ID, Partition: args.count("Partition", cursor.Partition)}
	if args.err != nil {
		return args.err
	}
	return c.ask(ctx, method, name, response)
}
