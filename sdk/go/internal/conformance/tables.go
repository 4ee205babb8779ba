package main

import (
	"context"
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
	columns, rows := []object{}, []object{}
	for _, column := range answer.Columns {
		columns = append(columns, object{"name": column.Name, "type": column.Type})
	}
	for row, err := range answer.Rows() {
		if err != nil {
			return nil, err
		}
		rows = append(rows, row)
	}
	return object{"columns": columns, "rows": rows, "freshness": describeFreshness(answer.Freshness)}, nil
}

func lookup(ctx context.Context, client *weirgate.Client, order order) (object, error) {
	var keys []string
	for _, key := range order.Keys {
		keys = append(keys, string(key))
	}
	found, err := weirgate.Lookup[object](ctx, client, order.Table, boundOf(order), keys...)
	return object{"rows": found.Rows, "freshness": describeFreshness(found.Freshness)}, err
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
