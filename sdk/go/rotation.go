package weirgate

import (
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/attributes"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
)

// A rotation is the order in which gRPC tries the servers. gRPC stays with any that takes its connection, even a proxy
// with nothing behind it, so it takes a turn of the rotation to move on from one of those.
type rotation struct {
	addresses []string
	resolver  *manual.Resolver
	turning   sync.Mutex
	turns     atomic.Int64
}

// turnKey names the attribute that makes an address new to gRPC at each turn, so that it connects anew.
type turnKey struct{}

func newRotation(addresses []string) *rotation {
	r := &rotation{addresses: addresses, resolver: manual.NewBuilderWithScheme("weirgate")}
	r.resolver.InitialState(r.stateAt(0))
	return r
}

// turnFrom puts the first server last, unless there has been a turn since the given one. So calls that fail together
// make one turn. Calls that are under way keep their connection.
func (r *rotation) turnFrom(turn int64) {
	r.turning.Lock()
	defer r.turning.Unlock()
	if r.turns.Load() == turn {
		r.resolver.UpdateState(r.stateAt(turn + 1))
		r.turns.Store(turn + 1)
	}
}

func (r *rotation) stateAt(turn int64) resolver.State {
	var state resolver.State
	for i := range r.addresses {
		address := r.addresses[(int(turn)+i)%len(r.addresses)]
		// ServerName is also the :authority of each call.
		state.Addresses = append(state.Addresses, resolver.Address{Addr: address, ServerName: address, Attributes: attributes.New(turnKey{}, turn)})
	}
	return state
}
