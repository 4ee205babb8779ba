package weirgate

import (
	"encoding/hex"
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"sync"
	"time"
)

const uuidBytes = 16

// scalarTargets remembers the answer of hasScalarTarget for each reflect.Type.
var scalarTargets sync.Map

// hasScalarTarget says whether a Go type has a []byte, a [16]byte or a time.Duration in it.
func hasScalarTarget(target reflect.Type) bool {
	if known, ok := scalarTargets.Load(target); ok {
		return known.(bool)
	}
	found := findScalarTarget(target, map[reflect.Type]bool{})
	scalarTargets.Store(target, found)
	return found
}

func findScalarTarget(target reflect.Type, seen map[reflect.Type]bool) bool {
	if seen[target] || decodesItself(reflect.New(target).Elem()) {
		return false
	}
	seen[target] = true
	switch target.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map:
		return isByteSlice(target) || isUUIDArray(target) || findScalarTarget(target.Elem(), seen)
	case reflect.Struct:
		for field := range target.Fields() {
			if findScalarTarget(field.Type, seen) {
				return true
			}
		}
	}
	return target == reflect.TypeFor[time.Duration]()
}

func isByteSlice(target reflect.Type) bool {
	return target.Kind() == reflect.Slice && target.Elem().Kind() == reflect.Uint8
}

func isUUIDArray(target reflect.Type) bool {
	return target.Kind() == reflect.Array && target.Elem().Kind() == reflect.Uint8 && target.Len() == uuidBytes
}

// decodeTextScalar reads BYTES into a []byte, a UUID into a [16]byte, and a TIME into a time.Duration.
// Any other target is given the text.
func decodeTextScalar(cell string, kind *columnType, target reflect.Value) error {
	text := strings.Trim(cell, `"`)
	switch {
	case kind == bytesType && isByteSlice(target.Type()):
		bytes, err := hex.DecodeString(text)
		target.SetBytes(bytes)
		return err
	case kind == uuidType && isUUIDArray(target.Type()):
		bytes, err := hex.DecodeString(strings.ReplaceAll(text, "-", ""))
		if err != nil || len(bytes) != uuidBytes {
			return fmt.Errorf("%s is not a UUID", cell)
		}
		copy(target.Bytes(), bytes)
		return nil
	case kind == timeType && target.Type() == reflect.TypeFor[time.Duration]():
		// "12:34:56.789" becomes "12h34m56.789s".
		sinceMidnight, err := time.ParseDuration(strings.Replace(strings.Replace(text, ":", "h", 1), ":", "m", 1) + "s")
		target.SetInt(int64(sinceMidnight))
		return err
	default:
		return decodeJSON(cell, target)
	}
}

// encodeParam writes a query's parameter as JSON. A [16]byte is written as a UUID.
func encodeParam(param any) ([]byte, error) {
	if id, ok := param.([uuidBytes]byte); ok {
		param = fmt.Sprintf("%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:])
	}
	return json.Marshal(param)
}
