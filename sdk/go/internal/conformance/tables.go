package main

import (
	"context"
	"math"
	"time"

	weirgate "weirgate.invalid/sdk/go"
)

func query(ctx context.Context, client *weirgate.Client, order order) (object, error) {
	options := weirgate.QueryOptions{Bound: boundOf(order)}
	for _, param := range order.Params {
		options.Params = append(options.Params, param)
	}
	answer, err := weirgate.Query[object](ctx, client, order.SQL, options)
	if err != nil {
		return nil, err
	}
	columns, rows := []object{}, []any{}
	for _, column := range answer.Columns {
		columns = append(columns, object{"name": column.Name, "type": column.Type})
	}
	for row, err := range answer.Rows() {
		if err != nil {
			return nil, err
		}
		rows = append(rows, spellNonFinite(row))
	}
	return object{"columns": columns, "rows": rows, "freshness": describeFreshness(answer.Freshness)}, nil
}

func lookup(ctx context.Context, client *weirgate.Client, order order) (object, error) {
	var keys []string
	for _, key := range order.Keys {
		keys = append(keys, string(key))
	}
	found, err := weirgate.Lookup[object](ctx, client, order.Table, boundOf(order), keys...)
	rows := make([]any, len(found.Rows))
	for i, row := range found.Rows {
		if row != nil {
			rows[i] = spellNonFinite(*row)
		}
	}
	return object{"rows": rows, "freshness": describeFreshness(found.Freshness)}, err
}

// spellNonFinite puts strings in place of the floats that JSON has no number for.
func spellNonFinite(cell any) any {
	switch cell := cell.(type) {
	case object:
		for name, part := range cell {
			cell[name] = spellNonFinite(part)
		}
	case []any:
		for i, part := range cell {
			cell[i] = spellNonFinite(part)
		}
	case float64:
		switch {
		case math.IsNaN(cell):
			return "NaN"
		case math.IsInf(cell, 1):
			return "Infinity"
		case math.IsInf(cell, -1):
			return "-Infinity"
		}
	}
	return cell
}

func boundOf(order order) weirgate.Bound {
	bound := weirgate.Bound{Staleness: duration(order.StalenessMs), MaxLag: order.MaxLag, After: order.After, Wait: duration(order.WaitMs)}
	if order.StalenessMs != nil && *order.StalenessMs == -1 {
		bound.Staleness = new(weirgate.AnyStaleness)
	}
	return bound
}

func describeFreshness(freshness weirgate.Freshness) object {
	described := object{"mark": freshness.Mark, "staleness_ms": nil, "lag": freshness.Lag, "tables": append([]string{}, freshness.Tables...)}
	described["rejected"], described["complete"] = freshness.Rejected, freshness.Complete
	if freshness.Staleness != nil {
		described["staleness_ms"] = freshness.Staleness.Milliseconds()
	}
	return described
}

func duration(millis *int64) *time.Duration {
	if millis == nil {
		return nil
	}
	return new(time.Duration(*millis) * time.Millisecond)
}
