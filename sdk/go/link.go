package weirgate

import (
	"context"
	"log/slog"
	"time"

	"weirgate.invalid/sdk/go/internal/pb"
)

// A server with a storage fault may take a call and fail it at once. One that lasts this long shows that it has recovered.
const recoveredAfter = time.Second

// A link carries a reader's messages, across any number of calls. All that can block is done here.
type link struct {
	client *Client
	join   *pb.Join
	events chan linkEvent
	// sent is signalled when a call's queue has room again.
	sent chan struct{}
}

// A linkEvent has one of its fields set.
type linkEvent struct {
	joined   chan *pb.ReadRequest // A new call's queue. Closing it ends the call, once all in it is taken in.
	response *pb.ReadResponse
	broke    error // If it may pass, the link tries again.
}

func (l *link) run(ctx context.Context) {
	var backoff backoff
	for {
		err := l.converse(ctx, &backoff)
		l.tell(ctx, linkEvent{broke: err})
		if !mayPass(err) || backoff.waitOut(ctx, err) != nil {
			return
		}
	}
}

func (l *link) tell(ctx context.Context, event linkEvent) {
	select {
	case l.events <- event:
	case <-ctx.Done():
	}
}

// converse makes one call, and says why it ended.
func (l *link) converse(ctx context.Context, retries *backoff) error {
	ctx, end := context.WithCancel(ctx)
	defer end()
	call, err := l.client.begin(ctx, "Groups/Read", &pb.ReadRequest{Join: l.join})
	if err != nil {
		return err
	}
	defer call.end()
	if err := call.receiveMore(&pb.ReadResponse{}); err != nil {
		return err
	}
	if retries.hasWarned && !isStorageFault(retries.cause) {
		slog.InfoContext(ctx, "weirgate: the server is back")
	}
	joinedAt := time.Now()
	queue := make(chan *pb.ReadRequest, 1)
	go l.send(call, queue)
	l.tell(ctx, linkEvent{joined: queue})
	for {
		response := &pb.ReadResponse{}
		if err := call.receiveMore(response); err != nil {
			if isTransient(err) || time.Since(joinedAt) >= recoveredAfter {
				*retries = backoff{}
			}
			return err
		}
		l.tell(ctx, linkEvent{response: response})
		for _, seat := range response.Seats {
			if refused := seat.GetConfirm().GetRefused(); len(refused) > 0 {
				slog.WarnContext(ctx, "weirgate: the server refused verdicts", "stream", l.join.Stream, "partition", seat.Partition, "offsets", refused)
			}
		}
	}
}

func (l *link) send(call *call, queue <-chan *pb.ReadRequest) {
	for {
		select {
		case <-call.ctx.Done():
			return
		case request, isOpen := <-queue:
			if !isOpen {
				call.stream.CloseSend()
				return
			}
			// A failure ends the call, so the receiving side reports it.
			if call.stream.SendMsg(request) != nil {
				return
			}
			signal(l.sent)
		}
	}
}

// signal wakes whoever waits on a channel that has room for one.
func signal(channel chan<- struct{}) {
	select {
	case channel <- struct{}{}:
	default:
	}
}
