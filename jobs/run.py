"""Index, train, evaluate and score: `medspark run`, for spark-submit."""

from medspark.cli.job import run_job

if __name__ == "__main__":
    run_job("run")
