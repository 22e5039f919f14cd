"""The Spark session, Spark jobs and the launch of distributed training."""
