"""Infrastructure shared by all stages: the run context, batched commits and derived tables."""
