"""Score the videos that the current model has not scored: `medspark score`, for spark-submit."""

from medspark.cli.job import run_job

if __name__ == "__main__":
    run_job("score")
