"""Launch and connect the ranks of distributed training."""
