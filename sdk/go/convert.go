package weirgate

import (
	"math"
	"time"
)

// arguments turns Go's signed numbers into the API's, and keeps the first that does not fit as an error.
type arguments struct {
	err error
}

func (a *arguments) check(isValid bool, what string, value any) {
	if !isValid && a.err == nil {
		a.err = errorf(ErrInvalidArgument, "%s cannot be %v", what, value)
	}
}

func (a *arguments) count(what string, value *int) *uint32 {
	if value == nil {
		return nil
	}
	a.check(*value >= 0 && int64(*value) <= math.MaxUint32, what, *value)
	return new(uint32(*value))
}

func (a *arguments) millis(what string, value *time.Duration) *uint64 {
	if value == nil {
		return nil
	}
	a.check(*value >= 0, what, *value)
	return new(uint64(value.Milliseconds()))
}

// lifetime rounds up, since zero would be for ever.
func (a *arguments) lifetime(what string, value time.Duration) *uint64 {
	if value > 0 {
		value = max(value, time.Millisecond)
	}
	return a.millis(what, unlessZero(value))
}

func unlessZero[T comparable](value T) *T {
	var zero T
	if value == zero {
		return nil
	}
	return &value
}

func timeOf(millis *int64) time.Time {
	if millis == nil {
		return time.Time{}
	}
	return time.UnixMilli(*millis).UTC()
}
