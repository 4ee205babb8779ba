package weirgate_test

import (
	"encoding/json"
	"fmt"
	"math"
	"strings"
	"testing"

	weirgate "weirgate.invalid/sdk/go"
)

// withNonFiniteRow gives a client of a server whose table "t" has one row, with the key "k".
func withNonFiniteRow(t *testing.T) *weirgate.Client {
	t.Helper()
	server := startServer(t)
	client := connect(t, server.address)
	value := `{"x": "Infinity", "word": "NaN", "list": [1.5, "-Infinity", null], "nest": {"a": "NaN", "b \"c\"": ["Infinity"], "word": "Infinity"}, "doc": ["NaN"]}`
	_, err := client.Produce(t.Context(), "s", weirgate.NewRecord{Key: []byte("k"), Value: []byte(value)})
	check(t, err)
	columns := `x DOUBLE, word TEXT, list DOUBLE[], nest STRUCT(a DOUBLE, "b ""c""" DOUBLE[], word TEXT), doc JSON`
	server.run("table", "create", "t", "--stream", "s", "--upsert", "--columns", columns)
	return client
}

// bothWays gives the row of withNonFiniteRow from a query, and from a lookup.
func bothWays[Row any](t *testing.T, client *weirgate.Client) []Row {
	t.Helper()
	found, err := weirgate.Lookup[Row](t.Context(), client, "t", weirgate.Bound{}, "k")
	check(t, err)
	return []Row{onlyRow[Row](t, client, "SELECT * FROM t"), *found.Rows[0]}
}

// same compares values as Go would write them, since NaN does not equal itself.
func same(t *testing.T, got, want any) {
	t.Helper()
	equal(t, fmt.Sprintf("%#v", got), fmt.Sprintf("%#v", want))
}

func TestDoublesThatAreNotFiniteAreFloatsInAMap(t *testing.T) {
	for _, row := range bothWays[map[string]any](t, withNonFiniteRow(t)) {
		same(t, row, map[string]any{
			"x":    math.Inf(1),
			"word": "NaN",
			"list": []any{json.Number("1.5"), math.Inf(-1), nil},
			"nest": map[string]any{"a": math.NaN(), `b "c"`: []any{math.Inf(1)}, "word": "Infinity"},
			"doc":  []any{"NaN"},
		})
	}
}

func TestDoublesThatAreNotFiniteAreFloatsInAStruct(t *testing.T) {
	type Base struct {
		X      float64    // Ratio hides this.
		Points []*float32 `json:"list,omitempty"`
	}
	type row struct {
		*Base
		Ratio float64 `json:"X"`
		Word  string
		Nest  *struct {
			A    float64
			Word any
		}
	}
	for _, row := range bothWays[row](t, withNonFiniteRow(t)) {
		same(t, []any{row.Ratio, row.X, row.Word}, []any{math.Inf(1), 0.0, "NaN"})
		same(t, []any{*row.Points[0], *row.Points[1], row.Points[2] == nil}, []any{1.5, math.Inf(-1), true})
		same(t, []any{row.Nest.A, row.Nest.Word}, []any{math.NaN(), "Infinity"})
	}
}

func TestATypeThatKeepsJSONGetsTheServersSpellingOfInfinity(t *testing.T) {
	client := withNonFiniteRow(t)
	equal(t, string(onlyRow[json.RawMessage](t, client, "SELECT x FROM t")), `{"x":"Infinity"}`)
	equal(t, string(onlyRow[struct{ X json.RawMessage }](t, client, "SELECT x FROM t").X), `"Infinity"`)
	value, err := onlyRow[struct{ X json.Number }](t, client, "SELECT x FROM t").X.Float64()
	check(t, err)
	equal(t, value, math.Inf(1))
}

func TestInfinityIsNoIntegerAndTextIsNoFloat(t *testing.T) {
	client := withNonFiniteRow(t)
	_, err := weirgate.Lookup[struct{ X int64 }](t.Context(), client, "t", weirgate.Bound{}, "k")
	failsWith(t, err, weirgate.ErrInvalidArgument)
	equal(t, strings.Contains(err.Error(), `"x"`), true)
	_, err = weirgate.Lookup[struct{ Word float64 }](t.Context(), client, "t", weirgate.Bound{}, "k")
	failsWith(t, err, weirgate.ErrInvalidArgument)
}
