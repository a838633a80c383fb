"""From the bytes of CSV, JSON, Parquet and spreadsheet files to records, and what a cell means."""
