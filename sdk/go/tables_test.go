package weirgate_test

import (
	"encoding/json"
	"testing"
	"time"

	weirgate "weirgate.invalid/sdk/go"
)

func onlyRow[Row any](t *testing.T, client *weirgate.Client, sql string, params ...any) Row {
	t.Helper()
	answer, err := weirgate.Query[Row](t.Context(), client, sql, weirgate.QueryOptions{Params: params})
	check(t, err)
	var rows []Row
	for row, err := range answer.Rows() {
		check(t, err)
		rows = append(rows, row)
	}
	equal(t, len(rows), 1)
	return rows[0]
}

func TestRowsAndParametersKeepTheirValues(t *testing.T) {
	server := startServer(t)
	client := connect(t, server.address)
	value := `{"id": 9007199254740993, "price": 12345678901234567890.12, "at": "2026-01-31T09:00:00.123Z", "day": "2026-01-31"}`
	_, err := client.Produce(t.Context(), "s", weirgate.NewRecord{Key: []byte("k"), Value: []byte(value)})
	check(t, err)
	server.run("table", "create", "t", "--stream", "s", "--upsert", "--columns", "id BIGINT, price DECIMAL(22,2), at TIMESTAMP, day DATE, note TEXT")

	type row struct {
		ID    int64
		Price json.Number
		At    time.Time
		Day   string
		Note  *string
	}
	want := row{9007199254740993, "12345678901234567890.12", time.Date(2026, 1, 31, 9, 0, 0, 123e6, time.UTC), "2026-01-31", nil}
	equal(t, onlyRow[row](t, client, "SELECT * FROM t WHERE id = $1 AND at = $2", want.ID, want.At), want)
	equal[any](t, onlyRow[map[string]any](t, client, "SELECT id FROM t")["id"], json.Number("9007199254740993"))

	found, err := weirgate.Lookup[row](t.Context(), client, "t", weirgate.Bound{Staleness: new(time.Duration(0))}, "missing", "k")
	check(t, err)
	equal(t, found.Rows[0], nil)
	equal(t, *found.Rows[1], want)
	equal(t, found.Columns[1], weirgate.Column{Name: "price", Type: "DECIMAL(22,2)"})

	_, err = weirgate.Lookup[struct{ ID int32 }](t.Context(), client, "t", weirgate.Bound{}, "k")
	failsWith(t, err, weirgate.ErrInvalidArgument)
}

func TestAnAnswerThatWasLeftNeverLooksWhole(t *testing.T) {
	client := connect(t, startServer(t).address)
	answer, err := weirgate.Query[json.RawMessage](t.Context(), client, "SELECT * FROM range(1000000)", weirgate.QueryOptions{})
	check(t, err)
	for _, err := range answer.Rows() {
		check(t, err)
		break
	}
	for _, err = range answer.Rows() {
	}
	failsWith(t, err, weirgate.ErrInterrupted)
}

func TestAnAnswerThatIsTooLargeToReadAheadIsWholeOrFails(t *testing.T) {
	server := startServer(t)
	client := connect(t, server.address)
	count := func(afterTheStart func()) (rows int, err error) {
		answer, err := weirgate.Query[json.RawMessage](t.Context(), client, "SELECT repeat('x', 1000) FROM range(120000)", weirgate.QueryOptions{})
		check(t, err)
		afterTheStart()
		for _, err = range answer.Rows() {
			rows++
		}
		return rows, err
	}
	rows, err := count(func() {})
	check(t, err)
	equal(t, rows, 120_000)
	_, err = count(server.kill)
	failsWith(t, err, weirgate.ErrInterrupted)
}

func TestALookupOfARejectedKeyIsErrRejected(t *testing.T) {
	server := startServer(t)
	client := connect(t, server.address)
	_, err := client.Produce(t.Context(), "s", weirgate.NewRecord{Key: []byte("k"), Value: []byte(`{"n": "many"}`)})
	check(t, err)
	server.run("table", "create", "t", "--stream", "s", "--upsert", "--columns", "n BIGINT")
	_, err = weirgate.Lookup[json.RawMessage](t.Context(), client, "t", weirgate.Bound{}, "k")
	failsWith(t, err, weirgate.ErrRejected)
}

func TestBytesAndUUIDsAreParameters(t *testing.T) {
	client := connect(t, startServer(t).address)
	type row struct {
		Data []byte
		ID   string
	}
	got := onlyRow[row](t, client, "SELECT decode($1, 'base64') AS data, $2 AS id", []byte{0, 255}, [16]byte{0: 0xab, 15: 1})
	equal(t, string(got.Data), "\x00\xff")
	equal(t, got.ID, "ab000000-0000-0000-0000-000000000001")
}
