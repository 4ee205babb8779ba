package weirgate

import (
	"cmp"
	"context"
	"log/slog"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
)

const (
	checkEvery = time.Second
	// A server that has been silent for this long is not taken to be serving, and the next is tried beside it.
	healthTimeout = time.Second
	// If none is serving, a client that needs a server waits this long for any to answer.
	answerTimeout = 3 * time.Second
	// Calls on a server that has been left get this long to end by themselves.
	leavingTime = 2 * time.Second
)

// A router chooses the server that new calls go to. With several, it leaves one that is not serving for one that is.
// With one, it makes no checks and has no goroutine.
type router struct {
	addresses []string
	options   []grpc.DialOption

	ctx        context.Context
	end        context.CancelFunc
	goroutines sync.WaitGroup
	prompts    chan struct{}

	mutex   sync.Mutex
	current *connection // It is nil until a server has been chosen.
	awaited *review     // New calls wait for this, if there is one.
}

// A review is a look at the servers that calls wait for.
type review struct {
	done chan struct{}
	err  error
}

func newRouter(addresses []string, options []grpc.DialOption) (*router, error) {
	r := &router{addresses: addresses, options: options, prompts: make(chan struct{}, 1)}
	if len(addresses) == 1 {
		only, err := newConnection(0, addresses[0], options)
		if err != nil {
			return nil, err
		}
		r.current = only
	}
	r.ctx, r.end = context.WithCancel(context.Background())
	if len(addresses) > 1 {
		r.goroutines.Go(r.watch)
	}
	return r, nil
}

// close returns once its goroutines have ended.
func (r *router) close() error {
	r.end()
	r.goroutines.Wait()
	if current := r.present(); current != nil {
		return current.Close()
	}
	return nil
}

func (r *router) present() *connection {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return r.current
}

// route gives the connection for a new call.
func (r *router) route(ctx context.Context) (*connection, error) {
	r.mutex.Lock()
	if r.current == nil {
		r.askForReview()
	}
	current, awaited := r.current, r.awaited
	r.mutex.Unlock()
	if awaited == nil {
		return current, nil
	}
	select {
	case <-awaited.done:
		return r.present(), awaited.err
	case <-ctx.Done():
		return nil, contextError(ctx)
	case <-r.ctx.Done():
		return nil, errorf(ErrInterrupted, "%w", errClosed)
	}
}

// doubt has a connection checked before the next call, if it is the present one and there are other servers.
func (r *router) doubt(doubted *connection) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if doubted == r.current && len(r.addresses) > 1 {
		r.askForReview()
	}
}

// askForReview needs the mutex to be held.
func (r *router) askForReview() {
	if r.awaited == nil {
		r.awaited = &review{done: make(chan struct{})}
		signal(r.prompts)
	}
}

func (r *router) watch() {
	for r.ctx.Err() == nil {
		var due <-chan time.Time
		if r.present() != nil {
			due = time.After(checkEvery)
		}
		select {
		case <-r.ctx.Done():
		case <-due:
			r.checkPresent()
		case <-r.prompts:
			r.finishReview(r.review())
		}
	}
}

func (r *router) review() error {
	if r.present() != nil {
		r.checkPresent()
		return nil
	}
	chosen, causes := r.choose(0, len(r.addresses), false)
	if chosen == nil {
		return unreachable(strings.Join(r.addresses, " or "), causes...)
	}
	r.use(chosen)
	return nil
}

func (r *router) finishReview(err error) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.awaited.err = err
	close(r.awaited.done)
	r.awaited = nil
}

func (r *router) use(chosen *connection) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.current = chosen
}

// checkPresent leaves a server that is not serving for one that is. One that is of no use at all, it leaves for any
// that answers.
func (r *router) checkPresent() {
	present := r.present()
	hasForeignPeer := present.hasForeignPeer.Swap(false)
	health := present.check(r.ctx, healthTimeout)
	if health.isServing {
		return
	}
	isOfUse := !hasForeignPeer && !health.isUnreachable
	other, _ := r.choose(present.index+1, len(r.addresses)-1, isOfUse)
	if other == nil {
		return
	}
	r.use(other)
	r.goroutines.Go(func() {
		slog.Warn("weirgate: the server is not serving, so calls now go to another", "from", present.address, "to", other.address)
		_ = sleep(r.ctx, leavingTime)
		present.Close()
	})
}

// A probe is the check of a server that may be chosen.
type probe struct {
	connection *connection
	health     health
}

// choose tries count servers in turn, from the one at first, and gives the first that is serving. If there is none, it
// gives one that answers, unless mustServe is set. With no connection, it gives the causes.
func (r *router) choose(first, count int, mustServe bool) (chosen *connection, causes []string) {
	timeout := answerTimeout
	if mustServe {
		timeout = healthTimeout
	}
	ctx, cancel := context.WithCancel(r.ctx)
	probes := make(chan probe, count)
	var opened []*connection
	var checks sync.WaitGroup
	defer func() {
		cancel()
		checks.Wait()
		for _, connection := range opened {
			if connection != chosen {
				connection.Close()
			}
		}
	}()

	var fallback *connection
	var overdue <-chan time.Time
	for pending := 0; len(opened) < count || pending > 0; {
		if len(opened) < count {
			index := (first + len(opened)) % len(r.addresses)
			connection, err := newConnection(index, r.addresses[index], r.options)
			if err != nil {
				return fallback, []string{err.Error()}
			}
			opened = append(opened, connection)
			pending++
			checks.Go(func() { probes <- probe{connection, connection.check(ctx, timeout)} })
			overdue = time.After(healthTimeout)
		} else if overdue == nil && fallback != nil {
			break
		}
		select {
		case <-overdue:
			overdue = nil
		case probe := <-probes:
			pending--
			switch {
			case probe.health.isServing:
				return probe.connection, nil
			case !probe.health.hasAnswered():
				causes = append(causes, probe.health.cause)
			case !mustServe:
				fallback = cmp.Or(fallback, probe.connection)
			}
		}
	}
	return fallback, causes
}
