"""The kinds of query. Each is one module that defines a `SPEC`, and one entry in `registry.SEARCHERS`."""
