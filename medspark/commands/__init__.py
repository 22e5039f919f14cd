"""The commands that combine stages or inspect a workspace: `run`, `status` and `demo`."""
