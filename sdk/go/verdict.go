package weirgate

import (
	"context"
	"errors"
	"strings"
	"time"

	"weirgate.invalid/sdk/go/internal/pb"
)

// The server keeps no more of an error.
const maxErrorBytes = 1 << 10

// A Handler does the work of one record. Nil acks it. An error runs it again after the group's backoff, unless
// it is or wraps one from [RetryAfter], [Reject] or [Hold]. A panic is a failed attempt.
//
// Its context has the values of the one given to [Client.Work]. It is cancelled shortly before the lease ends, if
// that cannot be renewed, or when a stop's grace is over. The handler must then return at once, since another
// reader may get the record. Whatever it returns is ignored, and the record runs again, uncharged.
//
// The context is also cancelled at the group's Timeout. That fails the attempt, whatever the handler returns later.
type Handler func(ctx context.Context, record Record) error

// RetryAfter is a handler's verdict that its record is to run again after delay, or after the group's backoff if
// delay is under a millisecond. Its key waits for it.
func RetryAfter(delay time.Duration, cause error) error {
	return &verdict{cause: cause, delayMillis: new(uint64(max(delay, 0).Milliseconds()))}
}

// Reject is a handler's verdict that its record can never succeed. It becomes a dead letter, and its key goes on.
func Reject(cause error) error {
	return &verdict{cause: cause, kind: pb.FailureKind_FAILURE_KIND_REJECT}
}

// Hold is a handler's verdict that its record needs a person. Its key waits for `weirgate group retry` or `skip`.
func Hold(cause error) error {
	return &verdict{cause: cause, kind: pb.FailureKind_FAILURE_KIND_HOLD}
}

type verdict struct {
	cause       error
	kind        pb.FailureKind
	delayMillis *uint64
}

func (v *verdict) Error() string {
	if v.cause == nil {
		return "the handler gave no cause"
	}
	return v.cause.Error()
}

func (v *verdict) Unwrap() error { return v.cause }

func failureOf(err error) *pb.Failure {
	if err == nil {
		return nil
	}
	failure := newFailure(pb.FailureKind_FAILURE_KIND_RETRY, err.Error())
	if verdict, ok := errors.AsType[*verdict](err); ok {
		failure.Kind, failure.DelayMs = verdict.kind, verdict.delayMillis
	}
	return failure
}

// newFailure repairs the text, since a batch with text that is not UTF-8 could never be sent.
func newFailure(kind pb.FailureKind, text string) *pb.Failure {
	text = strings.ToValidUTF8(text, "\uFFFD")
	return &pb.Failure{Kind: kind, Error: strings.ToValidUTF8(text[:min(len(text), maxErrorBytes)], "")}
}
