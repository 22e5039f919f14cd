"""Reproduce the two papers' tables on any videos and labels, from the presets in conf/.

    python benchmarks/papers.py SOURCE --labels LABELS -w WORKSPACE [--tables amid sampling sweep detection]

`sampling` and `sweep` fit each network once, and test on the test split, or else on the first fold.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from timing import build_parser

import medspark
from medspark.cli import display
from medspark.config import Options, parse_assignment
from medspark.detectors.dnn.detector import Detector
from medspark.detectors.protocol import unpack_examples
from medspark.engine.run import start_run
from medspark.evaluation.metrics import compute_accuracy
from medspark.inputs.labels.reading import read_labels
from medspark.inputs.labels.targets import POSITIVE
from medspark.spark.session import open_spark_context
from medspark.training.out_of_fold import encode_examples
from medspark.training.pipeline import fit_front_end, load_dataset

CONFIG_DIRECTORY = Path(__file__).resolve().parent.parent / "conf"

Row = list[Any]


def build_preset_options(name: str, arguments: argparse.Namespace, **settings: Any) -> Options:
    overrides = {
        **dict(map(parse_assignment, arguments.set)),
        **{f"dnn.{key}": value for key, value in settings.items()},
    }
    return {"config": CONFIG_DIRECTORY / f"{name}.toml", "settings": overrides}


def build_amid_table(arguments: argparse.Namespace) -> Iterator[Row]:
    yield ["experiment", "MAP", "AUC", "accuracy"]
    for experiment_number in range(1, 6):
        result = medspark.evaluate(
            arguments.workspace, labels=arguments.labels, **build_preset_options(f"amid-{experiment_number}", arguments)
        )
        yield [f"#{experiment_number}", *(result["detectors"]["bow"][key] for key in ("map", "auc", "accuracy"))]


def build_detection_table(arguments: argparse.Namespace) -> Iterator[Row]:
    yield ["detector", "MAP", "chance MAP", "AUC"]
    result = medspark.evaluate(
        arguments.workspace, labels=arguments.labels, **build_preset_options("ashraf-detection", arguments)
    )
    for name, measures in result["detectors"].items():
        yield [name, *(measures[key] for key in ("map", "chance_map", "auc"))]


def measure_classification(arguments: argparse.Namespace, options: Options) -> Row:
    """Train the DNN, and return frame accuracy, video accuracy, training core-seconds and weight megabytes."""
    with start_run("benchmark", arguments.workspace, options) as run:
        reader, dataset = load_dataset(run, read_labels(arguments.labels), ["dnn"])
        detector, targets = run.settings.build_detector("dnn"), dataset.labelled
        assert isinstance(detector, Detector)
        test_examples = set(
            (dataset.test if dataset.has_test_split else dataset.training.select_examples(dataset.folds == 0)).examples
        )
        is_test = np.array([example in test_examples for example in targets.examples])
        videos = reader.load_videos(detector.columns, dataset.videos.values())
        examples = encode_examples(
            detector, fit_front_end(run, reader, dataset, "dnn"), videos, targets.examples
        ).materialize_blocks()
        start = time.process_time()
        (model,) = detector.fit(
            examples, [targets.mask_examples(is_test | dataset.build_unusable_mask(targets.examples))]
        )
        seconds = time.process_time() - start
        test_posteriors = examples.map(
            lambda block: [
                (index, detector.compute_posteriors(model, rows))
                for index, rows in unpack_examples(block)
                if is_test[index]
            ]
        )
        example_indices, posteriors = zip(*(pair for block in test_posteriors.collect() for pair in block), strict=True)
    truth = targets.label_matrix[list(example_indices)] == POSITIVE
    frame_accuracy = compute_accuracy(
        truth.repeat([len(frames) for frames in posteriors], axis=0), np.concatenate(posteriors)
    )
    video_accuracy = compute_accuracy(truth, np.array([frames.mean(axis=0) for frames in posteriors]))
    return [frame_accuracy, video_accuracy, round(seconds), round(sum(array.nbytes for array in model.values()) / 1e6)]


def build_sampling_table(arguments: argparse.Namespace) -> Iterator[Row]:
    yield ["network", "frames", "frame accuracy", "video accuracy", "training core-seconds", "MB"]
    dense_overrides = {"epochs": arguments.dense_epochs, "rbm_epochs": 0} if arguments.dense_epochs else {}
    yield [
        "2000:2000:2000:N",
        "all",
        *measure_classification(arguments, build_preset_options("ashraf-dense", arguments, **dense_overrides)),
    ]
    sparse_overrides = {"rbm_epochs": 0} if arguments.dense_epochs else {}
    yield [
        "2000:2000:2000:N",
        "100",
        *measure_classification(
            arguments, build_preset_options("ashraf-dense", arguments, frames=100, **sparse_overrides)
        ),
    ]
    yield [
        "600:600:N",
        "100",
        *measure_classification(arguments, build_preset_options("ashraf-classification", arguments)),
    ]


def build_sweep_table(arguments: argparse.Namespace) -> Iterator[Row]:
    yield ["frames", "frame accuracy", "video accuracy", "training core-seconds", "MB"]
    for frames in (20, 50, 100, 150):
        yield [
            frames,
            *measure_classification(arguments, build_preset_options("ashraf-classification", arguments, frames=frames)),
        ]


TABLES = {
    "amid": build_amid_table,
    "sampling": build_sampling_table,
    "sweep": build_sweep_table,
    "detection": build_detection_table,
}


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("source")
    parser.add_argument("--labels", required=True)
    parser.add_argument("-w", "--workspace", required=True)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--dense-epochs", type=int, help="for a CPU: cap the dense run, and pre-train no large network")
    arguments = parser.parse_args()
    with open_spark_context("papers"):
        medspark.index(arguments.source, arguments.workspace)
        for name in arguments.tables:
            header, *rows = TABLES[name](arguments)
            print(name, *display.format_table(header, rows), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
