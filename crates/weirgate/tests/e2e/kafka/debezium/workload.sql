-- A table of PostgreSQL's common types, and seeded changes to it. Run this once in each schema.

CREATE TYPE mood AS ENUM ('sad', 'ok', 'happy');

CREATE TABLE items (
    id integer PRIMARY KEY, touches integer NOT NULL, small smallint, whole integer, big bigint, single real,
    double double precision, price numeric(12,2), exact numeric(38,10), free numeric, cash money, flag boolean,
    body text, label varchar(20), code char(5), blob bytea, token uuid, doc json, tree jsonb, page xml, day date,
    clock time, zoned_clock timetz, moment timestamp, coarse timestamp(3), instant timestamptz, span interval,
    bits bit(10), host inet, mac macaddr, feeling mood, counts integer[], tags text[], prices numeric(12,2)[],
    readings double precision[], shorts smallint[], tokens uuid[], pairs hstore, spot point, stretch int4range
);

-- Returns a number from 0 up to, but not including, the bound.
CREATE FUNCTION below(bound integer) RETURNS integer RETURN floor(random() * bound);

CREATE FUNCTION maybe(value anyelement) RETURNS anyelement LANGUAGE sql AS $$
    SELECT CASE WHEN random() < 0.85 THEN value END
$$;

-- A third of these texts are so long that PostgreSQL keeps them apart from their row, and leaves them out of updates.
CREATE FUNCTION some_text() RETURNS text LANGUAGE sql AS $$
    SELECT string_agg(md5(random()::text), '') FROM generate_series(1, CASE below(3) WHEN 0 THEN 90 ELSE 1 END)
$$;

CREATE FUNCTION some_time() RETURNS timestamp
    RETURN timestamp '1900-01-01' + below(70000) * interval '1 day' + random() * interval '24 hours';

-- Sets the columns that can be large, or else the others.
CREATE PROCEDURE fill(key integer, is_large boolean) LANGUAGE plpgsql AS $$
BEGIN
    IF is_large THEN
        UPDATE items SET
            body = maybe(E'"é\\\n😀' || some_text()), blob = maybe(decode(some_text() || some_text(), 'hex')),
            doc = maybe(json_build_object('text', some_text())),
            tree = maybe(jsonb_build_array(below(9), some_text(), NULL)), page = maybe(xmlelement(NAME a, some_text())),
            tags = maybe(ARRAY[some_text(), NULL, 'a, b']), pairs = maybe(hstore('k', some_text()))
        WHERE id = key;
        RETURN;
    END IF;
    UPDATE items SET
        small = maybe(below(65536) - 32768), whole = maybe(below(2147483647) - 1000000000),
        big = maybe(9223372036854775807 - below(1000)), single = maybe(random() * 1000),
        double = maybe((ARRAY[random(), -1e300 * random(), 'NaN', '-Infinity'])[1 + below(4)]),
        price = maybe(random() * 2000 - 1000), exact = maybe(1e27 + random()::numeric),
        free = maybe(round((random() * 1e6)::numeric, below(7))), cash = maybe((below(99999) / -100.0)::money),
        flag = maybe(random() < 0.5), label = maybe(repeat('ü', below(20))), code = maybe(below(999)::text),
        token = maybe(md5(random()::text)::uuid), day = maybe(some_time()), clock = maybe(some_time()),
        zoned_clock = maybe((some_time()::time || '+02')::timetz), moment = maybe(some_time()),
        coarse = maybe(some_time()), instant = maybe(some_time()),
        span = maybe(date_trunc('second', some_time() - some_time())),
        bits = maybe(below(1024)::bit(10)), host = maybe('10.0.0.0'::inet + below(9999)),
        mac = maybe(left(md5(random()::text), 12)::macaddr), feeling = maybe((enum_range(NULL::mood))[1 + below(3)]),
        counts = maybe(ARRAY[below(9), NULL]), prices = maybe(ARRAY[random() * -10]), readings = maybe(ARRAY[random()]),
        shorts = maybe(array_fill(7, ARRAY[below(3)])), tokens = maybe(ARRAY[md5(random()::text)::uuid]),
        spot = maybe(point(random(), below(9))), stretch = maybe(int4range(below(5), 4 + below(5)))
    WHERE id = key;
END $$;

-- Makes so many changes. There are few keys, so that each is deleted, used again and moved to many times.
CREATE PROCEDURE work(seed double precision, steps integer) LANGUAGE plpgsql AS $$
DECLARE
    key integer;
    other integer;
BEGIN
    PERFORM setseed(seed);
    FOR step IN 1..steps LOOP
        key := below(60);
        other := below(60);
        INSERT INTO items (id, touches) VALUES (key, 0) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            CALL fill(key, true);
            CALL fill(key, false);
        END IF;
        CASE below(8)
            WHEN 0 THEN DELETE FROM items WHERE id = key;
            WHEN 1, 2, 3 THEN UPDATE items SET id = other WHERE id = key AND other NOT IN (SELECT id FROM items);
            WHEN 4 THEN CALL fill(key, true);
            WHEN 5 THEN CALL fill(key, false);
            ELSE UPDATE items SET touches = touches + 1 WHERE id = key;
        END CASE;
        IF below(3) = 0 THEN
            COMMIT;
        END IF;
    END LOOP;
END $$;

CALL work(0, 30);
