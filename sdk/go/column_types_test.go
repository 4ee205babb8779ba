package weirgate

import (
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
