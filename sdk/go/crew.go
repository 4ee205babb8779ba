package weirgate

import (
	"context"
	"fmt"
	"log/slog"
	"runtime/debug"
	"time"

	"weirgate.invalid/sdk/go/internal/inbox"
	"weirgate.invalid/sdk/go/internal/pb"
)

// A crew is the goroutines that run a handler. They are kept, since growing a new one's stack can cost more than a record.
type crew struct {
	handler Handler
	size    int
	// Both have room for all that may run at once. Only an abandoned handler can make a send of a result wait.
	tasks   chan task
	results chan result
}

type task struct {
	ctx    context.Context
	job    *inbox.Job
	record Record
}

type result struct {
	job     *inbox.Job
	took    time.Duration
	failure *pb.Failure // Nil is an ack.
}

func newCrew(handler Handler, concurrency int) *crew {
	return &crew{handler: handler, tasks: make(chan task, concurrency), results: make(chan result, concurrency)}
}

// start takes the number of tasks that have no result yet, this one included.
func (c *crew) start(task task, running int) {
	if c.size < running {
		c.size++
		go c.serve()
	}
	c.tasks <- task
}

func (c *crew) dismiss() {
	close(c.tasks)
}

func (c *crew) serve() {
	for task := range c.tasks {
		c.attempt(task)
	}
}

// attempt gives one result, however the handler ends.
func (c *crew) attempt(task task) {
	var failure *pb.Failure
	startedAt, hasReturned := time.Now(), false
	defer func() {
		if !hasReturned {
			text := "the handler ended its goroutine"
			if value := recover(); value != nil {
				text = fmt.Sprint("the handler panicked: ", value)
			} else {
				go c.serve()
			}
			slog.ErrorContext(task.ctx, "weirgate: "+text,
				"stream", task.record.Stream, "partition", task.record.Partition, "offset", task.record.Offset, "stack", string(debug.Stack()))
			failure = newFailure(pb.FailureKind_FAILURE_KIND_CRASH, text)
		}
		c.results <- result{task.job, time.Since(startedAt), failure}
	}()
	failure = failureOf(c.handler(task.ctx, task.record))
	hasReturned = true
}
