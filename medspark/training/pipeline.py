"""The training pipeline: embed, resolve the dataset, pretrain, cross-fit, calibrate and evaluate.

Each step has its own module and takes explicit arguments. This module passes each step the run's settings, and records
its warnings.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import takewhile
from statistics import mean

from medspark.core.arrays import Arrays
from medspark.core.errors import UserError
from medspark.core.results import Metrics, MetricsDocument, TrainedModel
from medspark.engine.run import RunContext
from medspark.evaluation.report import render_report, select_report_examples
from medspark.indexing.embeddings import embed_videos
from medspark.inputs.labels.label import Label
from medspark.ml.calibrator import Calibrator
from medspark.scoring.advice import format_advice_notes
from medspark.scoring.model_assembly import dump_calibrator, load_calibrators
from medspark.spark.concurrent_jobs import run_concurrently
from medspark.training.calibrate import calibrate_rankings, collect_labelled_scores
from medspark.training.collection_sample import CollectionSample, score_collection_sample
from medspark.training.cross_fit import CrossFit, run_cross_fit
from medspark.training.dataset import Dataset, check_trainable, resolve_dataset
from medspark.training.evaluate.evaluate import evaluate_fits
from medspark.training.evaluate.report_cases import build_example_details
from medspark.training.forecasts import compute_forecasts
from medspark.training.pretrain import pretrain_front_end
from medspark.training.publish import describe_model, find_calibrated_model, save_current_model
from medspark.training.reader import FeatureReader
from medspark.workspace.model_labels import save_labels
from medspark.workspace.models import ModelRecord
from medspark.workspace.statistics import compute_index_totals


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    labels: Sequence[Label]
    reader: FeatureReader
    dataset: Dataset
    fits: dict[str, CrossFit]
    load_sample: Callable[[], CollectionSample]
    model: ModelRecord


def fit_model(run: RunContext, labels: Sequence[Label], *, retrain: bool = False) -> TrainingResult:
    """Return a calibrated model for `labels` without publishing it. `retrain` also refits stored front ends."""
    settings = run.settings
    run.cluster.preload_modules += ["torch"]
    reader, dataset = load_dataset(run, labels, settings.detectors)
    fits = fit_detectors(run, reader, dataset, settings.detectors, retrain=retrain)
    load_sample = cache(partial(score_collection_sample, reader, dataset, fits, settings.seed))
    model = describe_model(
        dataset, fits, settings=settings, encoder=reader.embedded.encoder if reader.embedded else None
    )
    with run.measure_stage("train"):
        model = find_calibrated_model(run.workspace, model) or _calibrate_model(model, dataset, fits, load_sample())
    return TrainingResult(
        labels=labels, reader=reader, dataset=dataset, fits=fits, load_sample=load_sample, model=model
    )


def _calibrate_model(
    model: ModelRecord, dataset: Dataset, fits: dict[str, CrossFit], sample: CollectionSample
) -> ModelRecord:
    labelled = collect_labelled_scores(dataset, fits)
    rankings = calibrate_rankings(labelled, sample, model.prior)
    return replace(
        model,
        rankings={name: dump_calibrator(ranking.calibrator) for name, ranking in rankings.items()},
        forecasts=compute_forecasts(dataset, labelled, sample, next(iter(rankings.values()))),
    )


def _calibrate_without_fold(training_result: TrainingResult, fold: int) -> dict[str, Calibrator]:
    """Return the calibrators of the fits that excluded `fold`. They are on the scale of the out-of-fold scores."""
    labelled = collect_labelled_scores(training_result.dataset, training_result.fits, without_fold=fold)
    sample = training_result.load_sample()
    rankings = calibrate_rankings(
        labelled, replace(sample, final_scores=sample.fold_scores), training_result.model.prior
    )
    return {name: ranking.calibrator for name, ranking in rankings.items()}


def load_dataset(run: RunContext, labels: Sequence[Label], detectors: Sequence[str]) -> tuple[FeatureReader, Dataset]:
    """Embed the videos if one of `detectors` reads embeddings, and resolve `labels` against the index."""
    workspace, cluster, settings = run.workspace, run.cluster, run.settings
    snapshot, embedding_result = workspace.index.load_snapshot(), None
    if not snapshot.row_count:
        raise UserError(f"{workspace.root} has no videos yet: run `medspark index` first.")
    cluster.check_ranks()
    if run.encoder and any("embeddings" in settings.build_detector(name).columns for name in detectors):
        with run.measure_stage("index"):
            embedding_result = embed_videos(cluster, workspace, run.encoder, settings.index)
        run.add_warnings(embedding_result.warnings)
        snapshot = embedding_result.index_snapshot
    dataset = resolve_dataset(
        cluster,
        workspace.index,
        snapshot,
        labels,
        settings=settings.corpus,
        max_music_ratio=workspace.features.music_verdict if settings.corpus.leave_out_music else 1.0,
        window_s=settings.window_s,
        seed=settings.seed,
    )
    run.add_warnings(dataset.notes)
    return FeatureReader(cluster=cluster, index=workspace.index, snapshot=snapshot, embedded=embedding_result), dataset


def fit_front_end(
    run: RunContext,
    reader: FeatureReader,
    dataset: Dataset,
    name: str,
    *,
    retrain: bool = False,
    before: str | None = None,
) -> Arrays:
    """Pretrain the front end of the detector `name`, and return its arrays.

    Args:
        retrain: Whether to refit steps that are already stored.
        before: The name of the step at which to stop, without fitting it. None fits all steps.
    """
    detector = run.settings.build_detector(name)
    steps = list(takewhile(lambda step: step.name != before, detector.list_pretraining_steps()))
    return pretrain_front_end(
        run.cluster,
        run.workspace,
        reader,
        dataset,
        detector=detector,
        steps=steps,
        seed=run.settings.seed,
        retrain=retrain,
    )


def fit_detectors(
    run: RunContext, reader: FeatureReader, dataset: Dataset, names: Sequence[str], *, retrain: bool
) -> dict[str, CrossFit]:
    """Pretrain and cross-fit the detectors `names` concurrently, and return the fits by name."""
    run.add_warnings(check_trainable(dataset))

    def fit_detector(name: str) -> CrossFit:
        return run_cross_fit(
            run.cluster,
            run.workspace,
            reader,
            dataset,
            name=name,
            settings=run.settings.get_detector_settings(name),
            front_end=fit_front_end(run, reader, dataset, name, retrain=retrain),
            seed=run.settings.seed,
        )

    slowest_first = sorted(names, key=lambda name: not run.settings.build_detector(name).is_slow)
    with run.measure_stage("train"):
        fits = run_concurrently(run.cluster, [partial(fit_detector, name) for name in slowest_first])
    return {name: fits[slowest_first.index(name)] for name in names}


def publish_model(run: RunContext, training_result: TrainingResult, *, base_id: str | None = None) -> TrainedModel:
    """Make the model current, and return `train`'s result. `base_id` is as in `save_current_model`."""
    model = training_result.model
    run.workspace.record_format()
    save_labels(run.workspace, model, training_result.labels)
    run.add_warnings(save_current_model(run.workspace, model, training_result.dataset, base_id))
    run.add_warnings(format_advice_notes(model))
    return {
        "model": model.id,
        "trained": list(model.fits),
        "events": model.events,
        "expected": model.forecasts_by_event,
    }


def evaluate_model(run: RunContext, training_result: TrainingResult) -> Metrics:
    """Evaluate the model, write the metrics and the report, and return `evaluate`'s result."""
    settings, reader, dataset = run.settings, training_result.reader, training_result.dataset
    evaluation = evaluate_fits(
        reader,
        dataset,
        training_result.fits,
        load_calibrators(training_result.model),
        against_background=settings.corpus.test_negatives == "background",
        calibrate_without_fold=partial(_calibrate_without_fold, training_result),
        seed=settings.seed,
    )
    run.add_warnings(evaluation.notes)
    test_set = evaluation.test_set
    predictions_by_ranking = evaluation.predictions
    metrics_directory = run.workspace.get_directory("metrics")
    metrics: Metrics = {
        "model": training_result.model.id,
        "protocol": evaluation.protocol,
        "examples": len(test_set.folds),
        "prior": training_result.model.prior or mean(training_result.model.priors),
        "detectors": evaluation.measures,
        "report": str(metrics_directory / f"{run.id}.html"),
    }
    if evaluation.occurrences:
        metrics["occurrences"] = evaluation.occurrences
    document: MetricsDocument = {"run": run.id, **metrics, "notes": run.notes}
    report_examples = select_report_examples(test_set, next(iter(predictions_by_ranking.values())), settings.report)
    details = build_example_details(reader, dataset, evaluation, report_examples, settings.index)
    html = render_report(
        document,
        compute_index_totals(run.workspace, reader.snapshot),
        test_set,
        predictions_by_ranking,
        details,
        settings.report,
    )
    for name in (run.id, "latest"):
        (metrics_directory / f"{name}.json").write_json(document)
        (metrics_directory / f"{name}.html").write(html.encode())
    return metrics
