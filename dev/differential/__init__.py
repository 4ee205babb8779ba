"""A differential test of weirgate's SQL against DuckDB, which `dev/test-sql` runs.

`values` and `tables` make the data. `expressions`, `aggregates` and `queries` make the queries, in both `dialects`.
`cluster` asks weirgate, `oracle` asks DuckDB, `comparing` judges their answers, and `running` ties these together.

Every query has one right answer. Where the two dialects differ by design, the generator spells the query differently
for DuckDB or keeps off that ground, and a comment that begins with "By design" says why. It never avoids a fault of
weirgate's.
"""
