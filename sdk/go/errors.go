package weirgate

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strconv"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Error is the type of every error that this package's calls give.
// If a context ended the call, [errors.Is] also finds the context's error. The reason is then [ErrInterrupted],
// or else [ErrPartlyWritten] or [ErrUnfinished] where one of those says more.
type Error struct {
	Reason  Reason
	message string
	cause   error
}

// Error names the cause and the next step. The wording may change.
func (e *Error) Error() string { return e.message }

// Is lets [errors.Is] compare an error with a [Reason].
func (e *Error) Is(target error) bool { return target == e.Reason }

// Unwrap gives the error behind this one, if there is one.
func (e *Error) Unwrap() error { return e.cause }

// A Reason says why a call failed, by the stable name that the API gives it.
// The server has more than are listed here, and they are passed on as they are.
type Reason string

// Error gives the reason's name.
func (r Reason) Error() string { return string(r) }

// The reasons that a program is likely to act on.
const (
	ErrInvalidArgument     Reason = "INVALID_ARGUMENT"      // A name, setting, position or query cannot be used.
	ErrTooLarge            Reason = "TOO_LARGE"             // A record or request is over its limit.
	ErrUnauthenticated     Reason = "UNAUTHENTICATED"       // The token is missing or wrong.
	ErrPermissionDenied    Reason = "PERMISSION_DENIED"     // The token, or the server's Kafka login, lacks a right.
	ErrNoSuchStream        Reason = "NO_SUCH_STREAM"        // No stream has that name.
	ErrNoSuchPartition     Reason = "NO_SUCH_PARTITION"     // The stream has no partition of that number.
	ErrNoSuchGroup         Reason = "NO_SUCH_GROUP"         // The group was deleted.
	ErrNoSuchTable         Reason = "NO_SUCH_TABLE"         // No table has that name.
	ErrRejected            Reason = "REJECTED"              // A key's newest record did not fit its table, so its row is not known.
	ErrNoSuchCall          Reason = "NO_SUCH_CALL"          // The server is too old for this call.
	ErrStreamExists        Reason = "STREAM_EXISTS"         // A stream of that name exists.
	ErrOrderDiffers        Reason = "ORDER_DIFFERS"         // The group exists, with another order.
	ErrHistoriesDiffer     Reason = "HISTORIES_DIFFER"      // One of an alias's tables lacks offsets that another has.
	ErrOffsetOutOfRange    Reason = "OFFSET_OUT_OF_RANGE"   // The offset is outside the partition.
	ErrInvalidCursorOffset Reason = "INVALID_CURSOR_OFFSET" // The same, for a cursor.
	ErrStuck               Reason = "STUCK"                 // A drain cannot end without an operator.
	ErrCursorMoved         Reason = "CURSOR_MOVED"          // The cursor was moved back or deleted under its subscription.
	ErrUpgradeNeeded       Reason = "UPGRADE_NEEDED"        // The call needs every node to run a later release than some do.
	ErrDiskFull            Reason = "DISK_FULL"             // The server's disk is full.
	ErrStorageFailed       Reason = "STORAGE_FAILED"        // The server could not read or write its storage.
	ErrTooStale            Reason = "TOO_STALE"             // A table did not meet the bound in time.
	ErrTimedOut            Reason = "TIMED_OUT"             // A query ran past its timeout.
	ErrLimitReached        Reason = "LIMIT_REACHED"         // There are as many of something as there may be.
	ErrPartlyWritten       Reason = "PARTLY_WRITTEN"        // A produce failed, and some of its records were written.
	ErrUnfinished          Reason = "UNFINISHED"            // A drain was stopped early, or retention removed some of its records.
	ErrUnavailable         Reason = "UNAVAILABLE"           // The call was not carried out; make it again.
	ErrInterrupted         Reason = "INTERRUPTED"           // The call may or may not have been carried out.
	ErrUnknown             Reason = "UNKNOWN"               // Anything else.
)

const proxyAdvice = "check the address, and that any proxy there passes gRPC over HTTP/2 to a running weirgate server"

var errClosed = errors.New("the client is closed; make another")

// errorf takes %w as [fmt.Errorf] does.
func errorf(reason Reason, format string, args ...any) error {
	err := fmt.Errorf(format, args...)
	return &Error{Reason: reason, message: err.Error(), cause: errors.Unwrap(err)}
}

// isTransient says whether the cause is a lost connection, or a server that is starting or stopping.
func isTransient(err error) bool {
	failure, ok := errors.AsType[*Error](err)
	return ok && failure.cause == nil && (failure.Reason == ErrUnavailable || failure.Reason == ErrInterrupted)
}

func isStorageFault(err error) bool {
	return errors.Is(err, ErrDiskFull) || errors.Is(err, ErrStorageFailed)
}

// mayPass says whether the cause may go away by itself. Whatever reads for a long time waits such an error out.
func mayPass(err error) bool {
	return isTransient(err) || isStorageFault(err)
}

// contextError is nil while ctx lasts.
func contextError(ctx context.Context) error {
	cause := ctx.Err()
	// The server knows the deadline too, and may act on it first.
	if deadline, ok := ctx.Deadline(); cause == nil && ok && !time.Now().Before(deadline) {
		cause = context.DeadlineExceeded
	}
	if cause == nil {
		return nil
	}
	return errorf(ErrInterrupted, "the call was stopped before its end: %w", cause)
}

func endedEarly() error {
	return errorf(ErrInterrupted, "the server ended the call; check that it is running")
}

// fromStatus explains the failure of a call that has left.
func fromStatus(failure *status.Status) error {
	for _, detail := range failure.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			return errorf(Reason(info.Reason), "%s", failure.Message())
		}
	}
	// What has no details came from gRPC itself, or from a proxy.
	if httpStatus, isForeign := foreignStatus(failure); isForeign {
		return errorf(reasonOfHTTPStatus(httpStatus), "something that is not weirgate answered with HTTP %d; %s", httpStatus, proxyAdvice)
	}
	switch failure.Code() {
	case codes.Unimplemented:
		return errorf(ErrNoSuchCall, "the server does not know this call; check its address, or upgrade it")
	case codes.OutOfRange, codes.ResourceExhausted:
		return errorf(ErrTooLarge, "%s", failure.Message())
	case codes.Unauthenticated:
		return errorf(ErrUnauthenticated, "the token is missing or wrong; give one with WithToken or WEIRGATE_TOKEN")
	case codes.PermissionDenied:
		return errorf(ErrPermissionDenied, "the call was refused; use a token that has the right to make it")
	default:
		return errorf(ErrInterrupted, "the connection to the server broke (%s)", failure.Message())
	}
}

var httpStatusText = regexp.MustCompile(`^unexpected HTTP status code received from server: (\d{3})`)

// foreignStatus gives the status of an answer that is plain HTTP, and not gRPC. Only the error's text tells the two apart.
func foreignStatus(failure *status.Status) (httpStatus int, isForeign bool) {
	found := httpStatusText.FindStringSubmatch(failure.Message())
	if found == nil {
		return 0, false
	}
	httpStatus, err := strconv.Atoi(found[1])
	return httpStatus, err == nil
}

// reasonOfHTTPStatus takes it that a proxy which redirects or refuses a call has not passed it on.
// After any other answer, it may have.
func reasonOfHTTPStatus(httpStatus int) Reason {
	switch {
	case httpStatus == http.StatusUnauthorized:
		return ErrUnauthenticated
	case httpStatus == http.StatusForbidden:
		return ErrPermissionDenied
	case httpStatus == http.StatusRequestEntityTooLarge:
		return ErrTooLarge
	case httpStatus >= 300 && httpStatus < 500:
		return ErrUnavailable
	default:
		return ErrInterrupted
	}
}
