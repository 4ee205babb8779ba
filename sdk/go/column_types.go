package weirgate

import (
	"regexp"
	"strings"
)

// A columnType says where the doubles are in a cell. It is nil for a type that has none.
type columnType struct {
	item   *columnType            // This is set for a list.
	fields map[string]*columnType // This is set for a struct, and has only the fields with doubles.
}

var (
	doubleType = &columnType{}
	typeToken  = regexp.MustCompile(`"(?:[^"]|"")*"|'(?:[^']|'')*'|\[\]|[(),]|[^\s(),\[]+`)
)

// rowType takes a row as a struct of its columns.
func rowType(columns []Column) *columnType {
	fields := map[string]*columnType{}
	for _, column := range columns {
		tokens := typeTokens(typeToken.FindAllString(column.Type, -1))
		if kind := tokens.takeType(); kind != nil {
			fields[column.Name] = kind
		}
	}
	return structOf(fields)
}

func structOf(fields map[string]*columnType) *columnType {
	if len(fields) == 0 {
		return nil
	}
	return &columnType{fields: fields}
}

// typeTokens are what is left to parse of a type such as `STRUCT(a DOUBLE, "b c" DATE[] FORMAT '%d/%m/%Y')`.
type typeTokens []string

func (t *typeTokens) take() (token string) {
	if len(*t) > 0 {
		token, *t = (*t)[0], (*t)[1:]
	}
	return token
}

func (t *typeTokens) takeIf(token string) bool {
	return len(*t) > 0 && (*t)[0] == token && t.take() == token
}

func (t *typeTokens) takeType() (kind *columnType) {
	switch name := t.take(); {
	case name == "DOUBLE":
		kind = doubleType
	case name == "STRUCT" && t.takeIf("("):
		kind = t.takeFields()
	case t.takeIf("("):
		for len(*t) > 0 && t.take() != ")" {
		}
	}
	for t.takeIf("[]") {
		if kind != nil {
			kind = &columnType{item: kind}
		}
	}
	// A format says how records spell a date or a timestamp. An answer always has ISO 8601.
	if t.takeIf("FORMAT") {
		t.take()
	}
	return kind
}

func (t *typeTokens) takeFields() *columnType {
	fields := map[string]*columnType{}
	for len(*t) > 0 && !t.takeIf(")") {
		name := t.take()
		if quoted, ok := strings.CutPrefix(name, `"`); ok {
			name = strings.ReplaceAll(strings.TrimSuffix(quoted, `"`), `""`, `"`)
		}
		if kind := t.takeType(); kind != nil {
			fields[name] = kind
		}
		t.takeIf(",")
	}
	return structOf(fields)
}
