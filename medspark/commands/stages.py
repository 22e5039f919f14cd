"""The stages of `train` and `evaluate` as separate commands, so that a cluster can give each its own resources."""

from typing import Unpack

from medspark.config import Options
from medspark.core.errors import UserError
from medspark.core.location import PathLike
from medspark.core.option_names import format_option
from medspark.core.results import FitEventsResult, RunResult, TrainDnnResult
from medspark.engine.run import start_run
from medspark.inputs.labels.reading import Labels, read_labels
from medspark.training.pipeline import (
    evaluate_model,
    fit_detectors,
    fit_front_end,
    fit_model,
    load_dataset,
    publish_model,
)
from medspark.workspace.label_binding import bind_labels


def train_sdae(
    workspace: PathLike, *, labels: Labels | None = None, retrain: bool = False, **options: Unpack[Options]
) -> RunResult:
    """Fit `bow`'s normaliser and autoencoder.

    Args:
        labels: Used only to exclude the test videos.
        retrain: Whether to refit steps that are already stored.
    """
    label_rows = [] if labels is None else read_labels(labels)
    with start_run("train-sdae", workspace, options) as run:
        reader, dataset = load_dataset(run, bind_labels(run.workspace, label_rows), ["bow"])
        with run.measure_stage("train"):
            fit_front_end(run, reader, dataset, "bow", retrain=retrain, before="codebook")
        return run.record_result({})


def build_codebook(
    workspace: PathLike, *, labels: Labels | None = None, retrain: bool = False, **options: Unpack[Options]
) -> RunResult:
    """Fit `bow`'s codebook, and any other missing front end of the selected detectors.

    Args:
        labels: Used only to exclude the test videos.
        retrain: Whether to refit steps that are already stored.
    """
    label_rows = [] if labels is None else read_labels(labels)
    with start_run("build-codebook", workspace, options) as run:
        reader, dataset = load_dataset(run, bind_labels(run.workspace, label_rows), run.settings.detectors)
        with run.measure_stage("train"):
            for name in run.settings.detectors:
                fit_front_end(run, reader, dataset, name, retrain=retrain)
        return run.record_result({})


def train_dnn(
    workspace: PathLike, *, labels: Labels, retrain: bool = False, **options: Unpack[Options]
) -> TrainDnnResult:
    """Fit the supervised networks among the selected detectors, for reuse by `fit_events` or `train`.

    `retrain` also refits their front ends. The result lists the ids of the fits.
    """
    label_rows = read_labels(labels)
    with start_run("train-dnn", workspace, options) as run:
        network_names = [name for name in run.settings.detectors if run.settings.build_detector(name).is_network]
        if not network_names:
            raise UserError(
                f"None of the detectors ({', '.join(run.settings.detectors)}) is a network: "
                f"add dnn or mil with {format_option('detectors')}."
            )
        fits = fit_detectors(
            run,
            *load_dataset(run, bind_labels(run.workspace, label_rows), network_names),
            network_names,
            retrain=retrain,
        )
        fit_ids = [fit.id for fit in fits.values()]
        return {**run.record_result({"fits": fit_ids}), "fits": fit_ids}


def fit_events(workspace: PathLike, *, labels: Labels, **options: Unpack[Options]) -> FitEventsResult:
    """Run `train` and then `evaluate`, reusing the stored fits, and return both results merged."""
    label_rows = read_labels(labels)
    with start_run("fit-events", workspace, options) as run:
        training_result = fit_model(run, bind_labels(run.workspace, label_rows))
        model, metrics = publish_model(run, training_result), evaluate_model(run, training_result)
        return {**run.record_result({**model, **metrics}), **model, **metrics}
