package weirgate

import (
	"encoding/json"
	"math"
	"testing"
	"time"
)

const uuidCell = `"00010203-0405-0607-0809-0a0b0c0d0eff"`

var uuidValue = [16]byte{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 255}

func TestBytesUUIDsAndTimesHaveGoTypes(t *testing.T) {
	decodesAs(t, "BYTES", `"00ff"`, []byte{0, 255})
	decodesAs(t, "BYTES", `""`, []byte{})
	decodesAs(t, "BYTES", "null", []byte(nil))
	decodesAs(t, "UUID", uuidCell, uuidValue)
	decodesAs(t, "UUID", "null", (*[16]byte)(nil))
	decodesAs(t, "TIME(3)", `"12:34:56.789"`, 12*time.Hour+34*time.Minute+56789*time.Millisecond)
	decodesAs(t, "TIME", `"23:59:59.999999999"`, 24*time.Hour-1)
	decodesAs(t, "TIME", `"24:00:00"`, 24*time.Hour)
	decodesAs[any](t, "NULL", "null", nil)
}

func TestBytesUUIDsAndTimesStayTextWhereTextIsAskedFor(t *testing.T) {
	decodesAs(t, "BYTES", `"00ff"`, "00ff")
	decodesAs[any](t, "BYTES", `"00ff"`, "00ff")
	decodesAs(t, "BYTES", `"00ff"`, json.RawMessage(`"00ff"`))
	decodesAs(t, "TEXT", `"aGk="`, []byte("hi"))
	decodesAs[any](t, "STRUCT(at TIME, x DOUBLE)", `{"at":"09:00:00","x":"NaN"}`, map[string]any{"at": "09:00:00", "x": math.NaN()})
}

func TestBytesUUIDsAndTimesAreDecodedAtAnyDepth(t *testing.T) {
	type part struct {
		IDs  [][16]byte
		Data []byte `json:"raw"`
		Hex  string
		At   time.Duration
		Next *part
	}
	decodesAs(t,
		"MAP(TEXT, STRUCT(at TIME(0), ids UUID[], raw BYTES, hex BYTES)[])",
		`{"a":[{"at":"01:00:00","ids":[`+uuidCell+`,null],"raw":"6869","hex":"6869"}],"b":null}`,
		map[string][]part{"a": {{IDs: [][16]byte{uuidValue, {}}, Data: []byte("hi"), Hex: "6869", At: time.Hour}}, "b": nil})
}

func TestTextThatIsNoUUIDDoesNotFitAnArray(t *testing.T) {
	var row struct{ X [16]byte }
	if err := decodeRow(`{"x":"00ff"}`, rowType([]Column{{"x", "UUID"}}), &row); err == nil {
		t.Fatalf("got %v, want an error", row)
	}
}
