"""Measure the accuracy of trained models, and compare it with YAMNet plus logistic regression.

    python benchmarks/accuracy.py VIDEOS LABELS -w WORKSPACE --only all peer few wrong ... [--encoder yamnet]

`all` and `peer` test by the labels' split or folds, and the others need a test split. `clean` needs `--clips`, the
labels of ESC-10. `peer` needs YAMNet. `occurrences` needs `--long`, the directory of the long recordings.
"""

import csv
import random
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from timing import build_parser

import medspark
from medspark.core.location import Location
from medspark.evaluation.metrics import compute_average_precision, compute_roc_auc
from medspark.features.encoders import yamnet
from medspark.inputs.labels.label import Label
from medspark.inputs.labels.reading import read_labels
from medspark.spark.session import open_spark_context
from medspark.workspace.embeddings import extract_stored_embeddings, open_embeddings_table
from medspark.workspace.workspace import Workspace

_COLUMNS = ("path", "event", "split", "fold", "group", "start_s", "end_s")


@dataclass
class Experiment:
    """The inputs that all experiments share."""

    labels: list[Label]
    workspace: Path
    clips: Path
    long_directory: Path
    scratch_directory: Path

    def write_labels(self, labels: Sequence[Label]) -> Path:
        with open(self.scratch_directory / "labels.csv", "w", newline="") as file:
            csv.writer(file).writerows([_COLUMNS, *([getattr(row, name) for name in _COLUMNS] for row in labels)])
        return self.scratch_directory / "labels.csv"

    def evaluate_labels(self, labels: Sequence[Label], seed: int) -> dict[str, Any]:
        settings = {"report.cases": 0, "seed": seed}
        return dict(medspark.evaluate(self.workspace, labels=self.write_labels(labels), settings=settings))

    def sample_positives(self, positive_count: int, seed: int) -> list[Label]:
        """Return `positive_count` random training positives of each event."""
        counts = Counter[str]()
        shuffled_labels = random.Random(seed).sample(self.labels, len(self.labels))
        positives = [row for row in shuffled_labels if row.event and row.split != "test"]
        return [row for row in positives if counts.update([row.event]) or counts[row.event] <= positive_count]

    @property
    def without_training_positives(self) -> list[Label]:
        return [row for row in self.labels if not row.event or row.split == "test"]


Metrics = dict[str, float]


def _get_detector_metrics(result: dict[str, Any], measure: str = "map") -> Metrics:
    return {f"{name} {measure}": measures[measure] for name, measures in result["detectors"].items()}


def measure_all_labels(experiment: Experiment, seed: int) -> Metrics:
    result = experiment.evaluate_labels(experiment.labels, seed)
    return _get_detector_metrics(result) | _get_fused_measures(result)


def _get_fused_measures(result: dict[str, Any]) -> Metrics:
    fused = result["detectors"]["fused"]
    measures = {name: fused[name] for name in ("accuracy", "ndc", "recall", "f1", "best_f1")}
    return measures | {"f1_share": fused["f1"] / fused["best_f1"]}


def measure_few_examples(experiment: Experiment, seed: int) -> Metrics:
    """Train on three, five or seven positives of each event, by seed. The other training videos are unlabelled."""
    test_labels = [row for row in experiment.labels if row.split == "test"]
    return _get_fused_measures(
        experiment.evaluate_labels(experiment.sample_positives(3 + 2 * (seed % 3), seed) + test_labels, seed)
    )


def measure_wrong_verdicts(experiment: Experiment, seed: int) -> Metrics:
    """Train on ten positives of each event, and again with one of each ten replaced by a video without the event."""
    test_labels = [row for row in experiment.labels if row.split == "test"]
    correct = experiment.sample_positives(10, seed)
    unused = [row for row in experiment.labels if row.split != "test" and row not in correct]
    random.Random(seed).shuffle(unused)
    mistaken = list(correct)
    for event, index in {row.event: index for index, row in enumerate(correct)}.items():
        wrong_index = next(index for index, row in enumerate(unused) if row.event != event)
        mistaken[index] = replace(unused.pop(wrong_index), event=event)
    f1_scores = [
        experiment.evaluate_labels(rows + test_labels, seed)["detectors"]["fused"]["f1"] for rows in (correct, mistaken)
    ]
    return dict(zip(("f1", "f1_with_wrong_verdicts"), f1_scores, strict=True))


def measure_three_positives(experiment: Experiment, seed: int) -> Metrics:
    """Train on three positives of each event, and all the background videos."""
    return _get_detector_metrics(
        experiment.evaluate_labels(experiment.sample_positives(3, seed) + experiment.without_training_positives, seed)
    )


def measure_clean_clips(experiment: Experiment, seed: int) -> Metrics:
    """Use the clips of folds 1 to 3, from which the training videos were mixed, as the only positives."""
    clips = [replace(row, split="train", fold="") for row in read_labels(experiment.clips) if int(row.fold) <= 3]
    medspark.index(experiment.clips.parent, experiment.workspace, only=experiment.write_labels(clips))
    return _get_detector_metrics(experiment.evaluate_labels(clips + experiment.without_training_positives, seed))


def measure_shuffled_labels(experiment: Experiment, seed: int) -> Metrics:
    """Permute the events among the labels. The AUC should be at chance."""
    events = random.Random(seed).sample([row.event for row in experiment.labels], len(experiment.labels))
    labels = [replace(row, event=event) for row, event in zip(experiment.labels, events, strict=True)]
    return _get_detector_metrics(experiment.evaluate_labels(labels, seed), "auc")


def measure_without_background(experiment: Experiment, seed: int) -> Metrics:
    """Train on twenty positives of each of three events and no background, and rank all other videos."""
    training_labels = [
        row
        for row in experiment.sample_positives(20, seed)
        if row.event in sorted({row.event for row in experiment.labels})[1:4]
    ]
    ranked_labels, metrics = [row for row in experiment.labels if row not in training_labels], []
    events = medspark.train(
        experiment.workspace, labels=experiment.write_labels(training_labels), settings={"seed": seed}
    )["events"]
    medspark.score(experiment.workspace)
    for event in events:
        hits = medspark.search(experiment.workspace, event=event, top=10**9).to_pylist()
        scores_by_name = {Location.parse(hit["uri"]).name: hit["score"] for hit in hits}
        truth = np.array([row.event == event for row in ranked_labels])
        scores = np.array([scores_by_name[row.path] for row in ranked_labels])
        metrics.append((compute_average_precision(truth, scores), compute_roc_auc(truth, scores)))
    return dict(zip(("map", "auc"), np.mean(metrics, axis=0), strict=True))


def measure_occurrences(experiment: Experiment, seed: int) -> Metrics:
    timed_labels = [replace(row, split="test") for row in read_labels(experiment.long_directory / "times.csv")]
    medspark.index(experiment.long_directory, experiment.workspace, only=experiment.write_labels(timed_labels))
    # The test videos keep their labels, since the long recordings are made of them.
    result = experiment.evaluate_labels(experiment.labels + timed_labels, seed)["occurrences"]
    return {name: result[name] for name in ("map", "f1", "median_iou", "false_alarms_per_hour")}


def measure_yamnet_peer(experiment: Experiment, seed: int) -> Metrics:
    """Fit a logistic regression for each event, on the mean and maximum of YAMNet's embeddings."""
    table, pooled = open_embeddings_table(Workspace.open(experiment.workspace), yamnet.NAME), {}
    for rows in (rows for file in table.load_snapshot().files for rows in table.read(file)):
        for video_id, stored in extract_stored_embeddings(table, rows).items():
            values = yamnet.dequantise(np.asarray(stored))
            pooled[Location.parse(video_id).name] = np.r_[values.mean(axis=0), values.max(axis=0)]
    labels = [row for row in experiment.labels if Path(row.path).name in pooled]
    inputs, events = np.array([pooled[Path(row.path).name] for row in labels]), np.array([row.event for row in labels])
    partitions = np.array([row.split or row.fold for row in labels])

    def iter_precisions() -> Iterator[float]:
        for is_test in (
            partitions == partition for partition in ({"test"} if "test" in partitions else set(partitions))
        ):
            for is_event in (events == event for event in set(events) - {""}):
                model = LogisticRegression(max_iter=1000)
                scores = model.fit(inputs[~is_test], is_event[~is_test]).decision_function(inputs[is_test])
                yield compute_average_precision(is_event[is_test], scores)

    return {"map": float(np.mean(list(iter_precisions())))}


def main() -> None:
    experiments = {
        "all": measure_all_labels,
        "few": measure_few_examples,
        "wrong": measure_wrong_verdicts,
        "peer": measure_yamnet_peer,
        "three": measure_three_positives,
        "clean": measure_clean_clips,
        "shuffled": measure_shuffled_labels,
        "alone": measure_without_background,
        "occurrences": measure_occurrences,
    }
    parser = build_parser(__doc__, "videos", "labels")
    parser.add_argument("-w", "--workspace", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=experiments, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    for name in ("--encoder", "--clips", "--long"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    with open_spark_context("accuracy"), tempfile.TemporaryDirectory() as scratch_directory:
        medspark.index(arguments.videos, arguments.workspace, encoder=arguments.encoder)
        experiment = Experiment(
            read_labels(arguments.labels), arguments.workspace, arguments.clips, arguments.long, Path(scratch_directory)
        )
        for name in arguments.only:
            runs = [experiments[name](experiment, seed) for seed in range(1 if name == "peer" else arguments.seeds)]
            means = (f"{key} {np.mean([run[key] for run in runs]):.3f}" for key in runs[0])
            print(f"{name}: {', '.join(means)}", flush=True)


if __name__ == "__main__":
    main()
