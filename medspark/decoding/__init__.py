"""The worker process that decodes files, and its client."""
