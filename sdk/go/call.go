package weirgate

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A call is made again at most this often: for most of a second, which covers a change of server.
const maxResends = 7

// These methods only read, or have the same effect however often they are carried out.
var repeatableMethods = map[string]bool{
	"Cursors/GetCursor":  true,
	"Cursors/SetCursor":  true,
	"Groups/CreateGroup": true, // This client always sets or_update.
	"Groups/GetGroup":    true,
	"Streams/Subscribe":  true,
	"Tables/Lookup":      true,
	"Tables/Query":       true,
}

// A call is one gRPC call, whose errors are all of type [Error].
type call struct {
	client *Client
	ctx    context.Context
	stream grpc.ClientStream
	end    context.CancelFunc

	connection *connection
	renewals   int64 // The connection had had so many when the call began.
}

// begin starts a call of method, such as "Streams/Produce", and sends its first request.
func (c *Client) begin(ctx context.Context, method string, request any) (*call, error) {
	connection, err := c.router.route(ctx)
	if err != nil {
		return nil, c.unlessStopped(ctx, err)
	}
	renewals := connection.renewals.Load()
	callCtx, end := context.WithCancel(ctx)
	stream, err := connection.NewStream(callCtx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/weirgate.v1."+method)
	if err != nil {
		end()
		if ctx.Err() == nil {
			c.router.doubt(connection)
		}
		return nil, c.unlessStopped(ctx, unreachable(c.servers, status.Convert(err).Message()))
	}
	// After io.EOF, it is receiving that tells what went wrong.
	if err := stream.SendMsg(request); err != nil && err != io.EOF {
		end()
		if strings.Contains(err.Error(), "invalid UTF-8") {
			return nil, errorf(ErrInvalidArgument, "a name or other text is not UTF-8; only keys and values may hold any bytes")
		}
		return nil, c.unlessStopped(ctx, fromStatus(status.Convert(err)))
	}
	return &call{client: c, ctx: ctx, stream: stream, end: end, connection: connection, renewals: renewals}, nil
}

// unreachable explains why no server could be reached, from what gRPC said of each that was tried.
func unreachable(servers string, causes ...string) error {
	advice := "start one with `weirgate serve`, or name another"
	var explained []string
	for _, cause := range causes {
		httpStatus, isForeign := foreignStatus(status.New(codes.Unavailable, cause))
		switch {
		case isForeign:
			cause = fmt.Sprintf("something that is not weirgate answered with HTTP %d", httpStatus)
			advice = proxyAdvice
		case strings.Contains(cause, "x509:"):
			advice = "its certificate must bear that name, and be trusted through WithTLSCA or WEIRGATE_TLS_CA"
		case strings.Contains(cause, "HTTP/1.1 header"):
			cause = "something that is not weirgate answered in HTTP/1"
			advice = proxyAdvice
		case strings.Contains(cause, "handshake"), strings.Contains(cause, "preface"):
			advice = "check that it answers, and whether it needs http:// or https://"
		}
		explained = append(explained, strings.Trim(strings.TrimPrefix(cause, "connection error: desc = "), `"`))
	}
	return errorf(ErrUnavailable, "cannot reach a server at %s (%s); %s", servers, strings.Join(explained, "; "), advice)
}

// unlessStopped gives err, unless it was the caller who ended the call.
func (c *Client) unlessStopped(ctx context.Context, err error) error {
	if stopped := contextError(ctx); stopped != nil {
		return stopped
	}
	if c.isClosed.Load() {
		return errorf(ErrInterrupted, "%w", errClosed)
	}
	return err
}

// receive gives io.EOF once the call has ended well.
func (c *call) receive(response any) error {
	err := c.stream.RecvMsg(response)
	if err == nil || err == io.EOF {
		return err
	}
	failure := status.Convert(err)
	explained := fromStatus(failure)
	_, isForeign := foreignStatus(failure)
	if isForeign {
		c.connection.hasForeignPeer.Store(true)
		c.connection.renewAfter(c.renewals)
	}
	if isForeign || errors.Is(explained, ErrUnavailable) {
		c.client.router.doubt(c.connection)
	}
	return c.client.unlessStopped(c.ctx, explained)
}

// receiveMore is for where the call must not end.
func (c *call) receiveMore(response any) error {
	if err := c.receive(response); err != io.EOF {
		return err
	}
	return endedEarly()
}

// open makes a call of one request, as far as its first response.
func (c *Client) open(ctx context.Context, method string, request, response any) (*call, error) {
	return withResends(ctx, method, func() (*call, error) { return c.openOnce(ctx, method, request, response) })
}

func (c *Client) openOnce(ctx context.Context, method string, request, response any) (*call, error) {
	call, err := c.begin(ctx, method, request)
	if err != nil {
		return nil, err
	}
	call.stream.CloseSend()
	if err := call.receiveMore(response); err != nil {
		call.end()
		return nil, err
	}
	return call, nil
}

// withResends makes a call again if it was not carried out, or if it may have been and is repeatable.
func withResends[Result any](ctx context.Context, method string, attempt func() (Result, error)) (Result, error) {
	var backoff backoff
	var interruption error
	for {
		result, err := attempt()
		if !isTransient(err) {
			return result, err
		}
		if errors.Is(err, ErrInterrupted) {
			if !repeatableMethods[method] {
				return result, err
			}
			interruption = err
		}
		if backoff.tries == maxResends {
			if interruption == nil || interruption == err {
				return result, err
			}
			// ErrUnavailable would promise that the call was not carried out.
			return result, errorf(ErrInterrupted, "%v. On trying again: %v", interruption, err)
		}
		if err := backoff.wait(ctx); err != nil {
			return result, err
		}
	}
}

// ask makes a call of one request and one response.
func (c *Client) ask(ctx context.Context, method string, request, response any) error {
	call, err := c.open(ctx, method, request, response)
	if err != nil {
		return err
	}
	defer call.end()
	// The response is the answer. Reading on to the end only spares the server a reset.
	_ = call.receive(response)
	return nil
}

// A backoff waits between tries to reach a server: briefly at first, and never for long.
type backoff struct {
	tries     int
	hasWarned bool
	cause     error // This is the last error that was waited out.
}

func (b *backoff) wait(ctx context.Context) error {
	longest := min(10*time.Millisecond<<min(b.tries, 6), 500*time.Millisecond)
	b.tries++
	return sleep(ctx, longest/2+rand.N(longest/2))
}

// waitOut is for tries that go on for ever, and so says once why nothing happens.
func (b *backoff) waitOut(ctx context.Context, cause error) error {
	b.cause = cause
	if !b.hasWarned && (b.tries >= 3 || isStorageFault(cause)) {
		b.hasWarned = true
		slog.WarnContext(ctx, "weirgate: the server is away or its storage has a fault; trying again until the server is back", "error", cause)
	}
	return b.wait(ctx)
}

func sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-time.After(duration):
		return nil
	case <-ctx.Done():
		return contextError(ctx)
	}
}
