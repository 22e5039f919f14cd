"""Search by trained event, by sound name and by example clip, with relevance feedback."""
