"""Fit what the model still lacks, and write the metrics: `medspark fit-events`, for spark-submit."""

from medspark.cli.job import run_job

if __name__ == "__main__":
    run_job("fit-events")
