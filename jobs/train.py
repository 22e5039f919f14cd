"""Fit the detectors, and make that model current: `medspark train`, for spark-submit."""

from medspark.cli.job import run_job

if __name__ == "__main__":
    run_job("train")
