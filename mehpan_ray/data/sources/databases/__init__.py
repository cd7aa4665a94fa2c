"""Sources whose tables are not files: SQLite, DuckDB, PostgreSQL and pandas DataFrames."""
