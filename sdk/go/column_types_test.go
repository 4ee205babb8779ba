package weirgate

import (
	"encoding/json"
	"fmt"
	"math"
	"reflect"
	"testing"
)

func TestAFormatIsNoPartOfAType(t *testing.T) {
	got := rowType([]Column{
		{"day", `DATE FORMAT '%d/%m/%Y'`},
		{"trip", `STRUCT(days DATE[] FORMAT '%d) ''%y, "x DOUBLE', fare DECIMAL(4,1), FORMAT DOUBLE[])`},
	})
	want := structOf(map[string]*columnType{"trip": structOf(map[string]*columnType{"FORMAT": {item: doubleType}})})
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v, want %+v", got, want)
	}
}

// decodesAs checks what a cell of a column's type becomes in the Go type of want.
// It compares values as Go would write them, since NaN does not equal itself.
func decodesAs[Cell any](t *testing.T, kind, cell string, want Cell) {
	t.Helper()
	var row struct{ X Cell }
	if err := decodeRow(`{"x":`+cell+`}`, rowType([]Column{{"x", kind}}), &row); err != nil {
		t.Fatalf("%s: %v", kind, err)
	}
	if got, want := fmt.Sprintf("%#v", row.X), fmt.Sprintf("%#v", want); got != want {
		t.Errorf("%s: got %s, want %s", kind, got, want)
	}
}

func TestDoublesInAMapColumnAreFloats(t *testing.T) {
	kind, cell := "MAP(TEXT, DOUBLE)", `{"NaN":"NaN","a":"-Infinity","b":1.5,"c":null}`
	decodesAs[any](t, kind, cell, map[string]any{"NaN": math.NaN(), "a": math.Inf(-1), "b": json.Number("1.5"), "c": nil})
	decodesAs(t, kind, cell, map[string]float64{"NaN": math.NaN(), "a": math.Inf(-1), "b": 1.5, "c": 0})
	decodesAs(t, kind, cell, struct{ A, B float64 }{math.Inf(-1), 1.5})
	decodesAs[any](t, kind, "null", nil)
}

func TestMapColumnsAreDecodedAtAnyDepth(t *testing.T) {
	type object = map[string]any
	decodesAs[any](t,
		"STRUCT(sums MAP(TEXT, DECIMAL(3,2)), maps MAP(TEXT, MAP(TEXT, STRUCT(x DOUBLE[], word TEXT)))[], y DOUBLE)",
		`{"sums":{"a":1.50},"maps":[{"a":{"b":{"x":["Infinity"],"word":"NaN"}},"c":{}},null],"y":"NaN"}`,
		object{
			"sums": object{"a": json.Number("1.50")},
			"maps": []any{object{"a": object{"b": object{"x": []any{math.Inf(1)}, "word": "NaN"}}, "c": object{}}, nil},
			"y":    math.NaN(),
		})
}

func TestStringsStayInAMapColumnThatIsNotKnownToHoldDoubles(t *testing.T) {
	for _, kind := range []string{"MAP(TEXT, TEXT)", "MAP(TEXT, JSON)", "MAP"} {
		decodesAs[any](t, kind, `{"a":"NaN"}`, map[string]any{"a": "NaN"})
	}
}
