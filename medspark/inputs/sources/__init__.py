"""List the videos of a directory, a glob or a manifest."""
