"""Train the autoencoder: `medspark train-sdae`, for spark-submit."""

import sys

from medspark.cli import main

if __name__ == "__main__":
    main(["train-sdae", *sys.argv[1:]])
