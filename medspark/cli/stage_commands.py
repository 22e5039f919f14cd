"""The commands that run one stage of `train` each, so that a cluster can give each stage different resources."""

import medspark
from medspark.cli import display
from medspark.cli.command import Command
from medspark.cli.options import LABELS, RETRAIN, TEST_LABELS, WORKSPACE

_EXAMPLES = ["--labels labels.csv -w ws"]

COMMANDS = (
    Command(
        "train-sdae",
        "Train the autoencoder",
        options=[WORKSPACE, TEST_LABELS, RETRAIN],
        examples=_EXAMPLES,
        load_function=lambda: medspark.train_sdae,
        format_result=display.format_stage_result,
    ),
    Command(
        "build-codebook",
        "Build the codebook and the other unsupervised models",
        options=[WORKSPACE, TEST_LABELS, RETRAIN],
        examples=_EXAMPLES,
        load_function=lambda: medspark.build_codebook,
        format_result=display.format_stage_result,
    ),
    Command(
        "train-dnn",
        "Train the supervised networks",
        options=[WORKSPACE, LABELS, RETRAIN],
        examples=_EXAMPLES,
        load_function=lambda: medspark.train_dnn,
        format_result=display.format_stage_result,
    ),
    Command(
        "fit-events",
        "Run the remaining stages of `train`, then `evaluate`",
        options=[WORKSPACE, LABELS],
        examples=_EXAMPLES,
        load_function=lambda: medspark.fit_events,
        format_result=display.format_metrics,
    ),
)
