package weirgate

import (
	"regexp"
	"strings"
)

// A columnType says where a cell has the scalars that encoding/json may be unable to decode: doubles, bytes, UUIDs and
// times of day. It is nil for a type that has none.
type columnType struct {
	scalar string                 // This is the SQL name of such a scalar.
	item   *columnType            // This is set for a list.
	fields map[string]*columnType // This is set for a struct, and has only the fields with such scalars.
	value  *columnType            // This is set for a map.
}

// hasTextScalar says whether a cell may have bytes, a UUID or a time of day in it. An answer writes those as text.
func (c *columnType) hasTextScalar() bool {
	if c == nil {
		return false
	}
	for _, field := range c.fields {
		if field.hasTextScalar() {
			return true
		}
	}
	return c.isTextScalar() || c.item.hasTextScalar() || c.value.hasTextScalar()
}

func (c *columnType) isTextScalar() bool {
	return c == bytesType || c == uuidType || c == timeType
}

// isObject says whether a cell is a JSON object, as that of a struct or a map is.
func (c *columnType) isObject() bool {
	return c.fields != nil || c.value != nil
}

// member gives the type of a struct's field, or of a map's value.
func (c *columnType) member(name string) *columnType {
	if c.value != nil {
		return c.value
	}
	return c.fields[name]
}

var (
	doubleType = &columnType{scalar: "DOUBLE"}
	bytesType  = &columnType{scalar: "BYTES"}
	uuidType   = &columnType{scalar: "UUID"}
	timeType   = &columnType{scalar: "TIME"}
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
	case name == "BYTES":
		kind = bytesType
	case name == "UUID":
		kind = uuidType
	case name == "TIME":
		kind = timeType
		t.skipDigits()
	case name == "STRUCT" && t.takeIf("("):
		kind = t.takeFields()
	case name == "MAP" && t.takeIf("("):
		kind = t.takeMap()
	default:
		t.skipDigits()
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

// skipDigits takes the numbers in brackets that may follow a type's name, as in `DECIMAL(4,1)`.
func (t *typeTokens) skipDigits() {
	if t.takeIf("(") {
		for len(*t) > 0 && t.take() != ")" {
		}
	}
}

// takeMap takes the rest of a type such as `MAP(TEXT, DOUBLE)`. The keys are always text in an answer.
func (t *typeTokens) takeMap() *columnType {
	t.takeType()
	t.takeIf(",")
	value := t.takeType()
	t.takeIf(")")
	if value == nil {
		return nil
	}
	return &columnType{value: value}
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
