"""Convert a source's files to rows of features and embeddings."""
