"""The workspace's storage: tables, model records, reviews and run records."""
