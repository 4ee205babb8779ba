package weirgate

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/attributes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/status"
)

// A connection leads to one server. gRPC makes it when it is first used, and again whenever it breaks.
type connection struct {
	*grpc.ClientConn
	index    int // This is the server's place in the client's list.
	address  string
	resolver *manual.Resolver

	renewing sync.Mutex
	renewals atomic.Int64
	// This is set when something other than weirgate has answered, until the router has seen it.
	hasForeignPeer atomic.Bool
}

// renewalKey names the attribute that makes an address new to gRPC at each renewal, so that it connects anew.
type renewalKey struct{}

func newConnection(index int, address string, options []grpc.DialOption) (*connection, error) {
	c := &connection{index: index, address: address, resolver: manual.NewBuilderWithScheme("weirgate")}
	c.resolver.InitialState(c.stateAt(0))
	conn, err := grpc.NewClient("weirgate:///server", append([]grpc.DialOption{grpc.WithResolvers(c.resolver)}, options...)...)
	if err != nil {
		return nil, errorf(ErrUnknown, "a connection cannot be set up: %w", err)
	}
	c.ClientConn = conn
	return c, nil
}

// renewAfter connects anew, since gRPC stays even with a proxy that has nothing behind it. It does nothing if there have
// been more renewals than those given, so calls that fail together make one. Calls that are under way go on.
func (c *connection) renewAfter(renewals int64) {
	c.renewing.Lock()
	defer c.renewing.Unlock()
	if c.renewals.Load() == renewals {
		c.resolver.UpdateState(c.stateAt(renewals + 1))
		c.renewals.Store(renewals + 1)
	}
}

func (c *connection) stateAt(renewals int64) resolver.State {
	// ServerName is also the :authority of each call.
	address := resolver.Address{Addr: c.address, ServerName: c.address, Attributes: attributes.New(renewalKey{}, renewals)}
	return resolver.State{Addresses: []resolver.Address{address}}
}

// A health is the outcome of a health check. A server that is neither serving nor unreachable has given some other answer.
type health struct {
	isServing     bool
	isUnreachable bool
	isSilent      bool
	cause         string // This says why it is unreachable or silent.
}

func (h health) hasAnswered() bool {
	return !h.isUnreachable && !h.isSilent
}

// check takes a refusal for an answer, since a proxy may pass on only other calls.
func (c *connection) check(ctx context.Context, timeout time.Duration) health {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	response, err := grpc_health_v1.NewHealthClient(c).Check(ctx, &grpc_health_v1.HealthCheckRequest{})
	switch failure := status.Convert(err); {
	case failure.Code() == codes.DeadlineExceeded, failure.Code() == codes.Canceled:
		return health{isSilent: true, cause: "no answer"}
	case failure.Code() == codes.Unavailable && len(failure.Details()) == 0:
		return health{isUnreachable: true, cause: failure.Message()}
	default:
		return health{isServing: response.GetStatus() == grpc_health_v1.HealthCheckResponse_SERVING}
	}
}
