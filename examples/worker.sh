#!/bin/sh
# A whole worker: one record a line in, one reply a line out. For fields that may hold quotes, use jq or --each.
field() { printf '%s\n' "$line" | tr -d '\\' | sed -E "s/.*\"$1\": ?\"?([^\",}]*).*/\1/"; }

while read -r line; do
    id=${line#*:} && id=${id%%,*} # It is always the first field.
    if total=$(printf %.2f "$(field total)" 2>/dev/null); then
        echo "billed $(field key) $total" >&2
        echo "{\"ack\":$id}"
    else
        echo "{\"hold\":$id,\"error\":\"the total is not a number\"}"
    fi
done
