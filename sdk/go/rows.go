package weirgate

import (
	"encoding"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
)

// decodeRow decodes a row's JSON into what row points to.
func decodeRow(line string, kind *columnType, row any) error {
	if err := decodeCell(line, kind, reflect.ValueOf(row).Elem()); err != nil {
		return errorf(ErrInvalidArgument, "a row does not fit its Go type (%w); change the type, or cast the column", err)
	}
	return nil
}

// decodeCell reads the doubles that are written as "NaN", "Infinity" and "-Infinity", which encoding/json cannot.
// It also reads bytes, UUIDs and times of day into the Go types that are not text.
// It leaves all else to that package, and so also the error for a target that cannot hold the cell.
func decodeCell(cell string, kind *columnType, target reflect.Value) error {
	if !needsOwnDecoding(cell, kind, target.Type()) || decodesItself(target) {
		return decodeJSON(cell, target)
	}
	switch {
	case target.Kind() == reflect.Pointer:
		target.Set(reflect.New(target.Type().Elem()))
		return decodeCell(cell, kind, target.Elem())
	case kind.isTextScalar():
		return decodeTextScalar(cell, kind, target)
	case target.Type() == reflect.TypeFor[json.Number]() && kind == doubleType:
		target.SetString(strings.Trim(cell, `"`))
		return nil
	case target.Kind() == reflect.Interface && target.NumMethod() == 0:
		value := reflect.New(usualGoType(kind)).Elem()
		err := decodeCell(cell, kind, value)
		target.Set(value)
		return err
	case kind == doubleType && target.CanFloat():
		value, err := strconv.ParseFloat(strings.Trim(cell, `"`), 64)
		target.SetFloat(value)
		return err
	case kind.item != nil && (target.Kind() == reflect.Slice || target.Kind() == reflect.Array):
		return decodeList(cell, kind.item, target)
	case kind.isObject() && target.Kind() == reflect.Struct,
		kind.isObject() && target.Kind() == reflect.Map && target.Type().Key().Kind() == reflect.String:
		return decodeObject(cell, kind, target)
	default:
		return decodeJSON(cell, target)
	}
}

// needsOwnDecoding says whether encoding/json might fail to decode a cell into the target, or decode it wrongly.
func needsOwnDecoding(cell string, kind *columnType, target reflect.Type) bool {
	return mayHaveNonFinite(cell, kind) || cell != "null" && kind.hasTextScalar() && hasScalarTarget(target)
}

func mayHaveNonFinite(cell string, kind *columnType) bool {
	return kind != nil && (strings.Contains(cell, `NaN"`) || strings.Contains(cell, `Infinity"`))
}

func decodesItself(target reflect.Value) bool {
	switch target.Addr().Interface().(type) {
	case json.Unmarshaler, encoding.TextUnmarshaler:
		return true
	default:
		return false
	}
}

func decodeJSON(text string, target reflect.Value) error {
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	return decoder.Decode(target.Addr().Interface())
}

// usualGoType gives the type that a cell has in an interface.
func usualGoType(kind *columnType) reflect.Type {
	switch {
	case kind.item != nil:
		return reflect.TypeFor[[]any]()
	case kind.isObject():
		return reflect.TypeFor[map[string]any]()
	default:
		return reflect.TypeFor[float64]()
	}
}

func decodeList(cell string, kind *columnType, target reflect.Value) error {
	var items []json.RawMessage
	if err := json.Unmarshal([]byte(cell), &items); err != nil {
		return err
	}
	if target.Kind() == reflect.Slice {
		target.Set(reflect.MakeSlice(target.Type(), len(items), len(items)))
	}
	for i := range min(len(items), target.Len()) {
		if err := decodeCell(string(items[i]), kind, target.Index(i)); err != nil {
			return err
		}
	}
	return nil
}

// decodeObject fills a struct or a map, one member at a time.
func decodeObject(cell string, kind *columnType, target reflect.Value) error {
	if target.Kind() == reflect.Map && target.IsNil() {
		target.Set(reflect.MakeMap(target.Type()))
	}
	decoder := json.NewDecoder(strings.NewReader(cell))
	if _, err := decoder.Token(); err != nil {
		return err
	}
	for decoder.More() {
		token, err := decoder.Token()
		if err != nil {
			return err
		}
		name, _ := token.(string)
		var member json.RawMessage
		if err := decoder.Decode(&member); err != nil {
			return err
		}
		if err := decodeMember(name, string(member), kind.member(name), target); err != nil {
			return fmt.Errorf("in %q: %w", name, err)
		}
	}
	return nil
}

func decodeMember(name, cell string, kind *columnType, target reflect.Value) error {
	if target.Kind() == reflect.Map {
		value := reflect.New(target.Type().Elem()).Elem()
		err := decodeCell(cell, kind, value)
		target.SetMapIndex(reflect.ValueOf(name).Convert(target.Type().Key()), value)
		return err
	}
	if needsOwnDecoding(cell, kind, target.Type()) {
		if field, ok := fieldNamed(name, target); ok {
			return decodeCell(cell, kind, field)
		}
	}
	quoted, err := json.Marshal(name)
	if err != nil {
		return err
	}
	return decodeJSON("{"+string(quoted)+":"+cell+"}", target)
}

// fieldNamed finds the field that encoding/json would fill, and makes any embedded struct on the way to it.
func fieldNamed(name string, target reflect.Value) (field reflect.Value, ok bool) {
	fields := jsonFields(target.Type(), nil, nil)
	at := slices.IndexFunc(fields, func(field jsonField) bool { return field.name == name })
	if at < 0 {
		at = slices.IndexFunc(fields, func(field jsonField) bool { return strings.EqualFold(field.name, name) })
	}
	if at < 0 {
		return field, false
	}
	chosen := fields[at]
	for _, rival := range fields {
		if rival.name == chosen.name && rival.hides(chosen) {
			chosen = rival
		}
	}
	field = target
	for _, index := range chosen.path {
		if field.Kind() == reflect.Pointer && field.IsNil() {
			if !field.CanSet() {
				return field, false
			}
			field.Set(reflect.New(field.Type().Elem()))
		}
		field = reflect.Indirect(field).Field(index)
	}
	return field, field.CanSet()
}

// A jsonField is a field of a struct, or of one that is embedded in it.
type jsonField struct {
	name     string
	isTagged bool
	path     []int
}

func (f jsonField) hides(other jsonField) bool {
	return len(f.path) < len(other.path) || len(f.path) == len(other.path) && f.isTagged && !other.isTagged
}

// jsonFields lists the fields of a struct that is at path, and is embedded in the outer ones.
func jsonFields(holder reflect.Type, path []int, outer []reflect.Type) (fields []jsonField) {
	if slices.Contains(outer, holder) {
		return nil
	}
	for field := range holder.Fields() {
		tag, inner := field.Tag.Get("json"), field.Type
		if inner.Kind() == reflect.Pointer {
			inner = inner.Elem()
		}
		name, _, _ := strings.Cut(tag, ",")
		path := slices.Concat(path, field.Index)
		switch {
		case tag == "-":
		case field.Anonymous && name == "" && inner.Kind() == reflect.Struct:
			fields = append(fields, jsonFields(inner, path, append(outer, holder))...)
		case field.IsExported() && name == "":
			fields = append(fields, jsonField{field.Name, false, path})
		case field.IsExported():
			fields = append(fields, jsonField{name, true, path})
		}
	}
	return fields
}
