"""Merge small files and delete dead ones: `medspark compact`, for spark-submit."""

from medspark.cli.job import run_job

if __name__ == "__main__":
    run_job("compact")
