"""Train the supervised networks: `medspark train-dnn`, for spark-submit."""

from medspark.cli.job import run_job

if __name__ == "__main__":
    run_job("train-dnn")
