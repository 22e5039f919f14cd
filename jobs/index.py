"""Decode what is new or changed, and store its features: `medspark index`, for spark-submit."""

from medspark.cli.job import run_job

if __name__ == "__main__":
    run_job("index")
