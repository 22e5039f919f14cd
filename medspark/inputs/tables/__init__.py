"""Readers of CSV, Excel and Parquet tables."""
