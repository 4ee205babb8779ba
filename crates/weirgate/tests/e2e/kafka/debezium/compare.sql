-- Compares a copy with its source inside PostgreSQL, so that nothing of weirgate's decides what a cell should be.

CREATE EXTENSION hstore;

-- Both cells are JSON: the source's as PostgreSQL writes it, and the copy's as a query's answer has it.
CREATE FUNCTION is_same(kind regtype, source jsonb, copy jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    source_text text := source #>> '{}';
    copy_text text := copy #>> '{}';
BEGIN
    IF source_text IS NULL OR copy_text IS NULL THEN
        RETURN source IS NOT DISTINCT FROM copy;
    END IF;
    RETURN CASE
        WHEN kind IN ('timestamp'::regtype, 'timestamptz') THEN source_text::timestamptz = copy_text::timestamptz
        WHEN kind = 'time'::regtype THEN source_text::time = copy_text::time
        WHEN kind = 'timetz'::regtype THEN (source_text::timetz AT TIME ZONE 'UTC')::time = copy_text::time
        WHEN kind = 'interval'::regtype THEN extract(epoch FROM source_text::interval) * 1000000 = copy::numeric
        WHEN kind = 'money'::regtype THEN source_text::money::numeric = copy::numeric
        WHEN kind = 'bytea'::regtype THEN source_text = '\x' || copy_text
        WHEN kind = 'point'::regtype THEN source_text = point((copy -> 'x')::float8, (copy -> 'y')::float8)::text
        ELSE source = copy
    END;
END $$;

-- Lists each cell of `items` that differs in `copies`, which is a list of rows. A row on one side only is one line.
CREATE FUNCTION differences(copies jsonb) RETURNS TABLE (key integer, what text) LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    WITH pairs AS (
        SELECT coalesce(id, (copy -> 'id')::integer) AS id, to_jsonb(items) AS source, copy
        FROM items FULL JOIN jsonb_array_elements(copies) AS copy ON id = (copy -> 'id')::integer
    )
    SELECT id, CASE WHEN copy IS NULL THEN 'is missing' ELSE 'is extra' END
    FROM pairs WHERE source IS NULL OR copy IS NULL
    UNION ALL
    SELECT id, 'is there twice' FROM pairs GROUP BY id HAVING count(*) > 1
    UNION ALL
    SELECT id, format('%s is %s, not %s', attname, left(copy ->> attname, 50), left(source ->> attname, 50))
    FROM pairs, pg_attribute
    WHERE attrelid = 'items'::regclass AND attnum > 0 AND NOT attisdropped AND source IS NOT NULL AND copy IS NOT NULL
        AND NOT is_same(atttypid, source -> attname, copy -> attname)
    ORDER BY 1, 2;
END $$;
