"""Build the codebook: `medspark build-codebook`, for spark-submit."""

from medspark.cli.job import run_job

if __name__ == "__main__":
    run_job("build-codebook")
