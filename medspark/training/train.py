"""The `train` and `evaluate` commands."""

import logging
from dataclasses import replace
from typing import Unpack

from medspark.config import Options, load_settings
from medspark.core.location import PathLike
from medspark.core.results import EvaluateResult, TrainResult
from medspark.engine.run import start_run
from medspark.inputs.labels.reading import Labels, read_labels
from medspark.training.label_merging import merge_with_model_labels
from medspark.training.pipeline import evaluate_model, fit_model, publish_model
from medspark.workspace.label_binding import bind_labels
from medspark.workspace.models import load_model_by_role
from medspark.workspace.table import ConflictError

log = logging.getLogger(__name__)


def train(
    workspace: PathLike, *, labels: Labels, add: bool = False, retrain: bool = False, **options: Unpack[Options]
) -> TrainResult:
    """Fit the detectors on the labelled videos outside the test split, and make the model current.

    Stored fits with the same inputs are reused.

    Args:
        add: Whether to keep the current model's labels, and so its events, and any of its settings that are not passed.
        retrain: Whether to refit the unsupervised front ends even if they are stored.
    """
    label_rows = read_labels(labels)
    with start_run("train", workspace, options) as run:
        if not add:
            training_result = fit_model(run, bind_labels(run.workspace, label_rows), retrain=retrain)
            model = publish_model(run, training_result)
            return {**run.record_result(model), **model}
        while True:
            base_model = load_model_by_role(run.workspace, "current")
            run.settings = load_settings(options, inherited=base_model.inherited_settings if base_model else None)
            training_result = fit_model(
                run, merge_with_model_labels(run.workspace, label_rows, labels), retrain=retrain
            )
            try:
                model = publish_model(run, training_result, base_id=base_model.id if base_model else "")
                return {**run.record_result(model), **model}
            except ConflictError:
                log.info("Another run has changed the current model. Retraining with its labels included.")
                retrain = False


def evaluate(
    workspace: PathLike, *, labels: Labels, folds: int | None = None, **options: Unpack[Options]
) -> EvaluateResult:
    """Compute the metrics and write the report, fitting any missing detectors. The current model is unchanged.

    Args:
        folds: Ignore the split and the folds in `labels`, and cross-validate with this many folds.
    """
    label_rows = read_labels(labels)
    if folds is not None:
        options["settings"] = {**(options.get("settings") or {}), "corpus.folds": folds}
        label_rows = [replace(row, split="", fold="") for row in label_rows]
    with start_run("evaluate", workspace, options) as run:
        metrics = evaluate_model(run, fit_model(run, bind_labels(run.workspace, label_rows)))
        return {**run.record_result(metrics), **metrics}
