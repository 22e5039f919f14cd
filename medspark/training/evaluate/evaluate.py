"""Score the test split, or else each fold, with detectors and calibrators that were fitted without it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import compress

import numpy as np

from medspark.core.arrays import Array
from medspark.core.measures import OccurrenceMeasures, RankingMeasures
from medspark.evaluation.aggregate import RankingPredictions, TestSet, summarise_ranking
from medspark.inputs.labels.targets import NEGATIVE, POSITIVE
from medspark.ml.calibrator import Calibrator
from medspark.ml.folds import NO_VALIDATION_FOLD
from medspark.scoring.fused_model import FusedModel
from medspark.training.cross_fit import CrossFit
from medspark.training.dataset import Dataset
from medspark.training.evaluate.occurrence_metrics import evaluate_occurrences
from medspark.training.reader import FeatureReader
from medspark.training.window_scoring import score_example_windows
from medspark.training.windowing import get_example_duration
from medspark.workspace.index_table import STATUSES_WITH_FEATURES


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    test_set: TestSet
    protocol: str
    models: dict[int, FusedModel]
    """For each fold of the test set, the model that scored it."""
    predictions: dict[str, RankingPredictions]
    measures: dict[str, RankingMeasures]
    occurrences: OccurrenceMeasures | None
    """The default ranking's occurrence metrics, if the test labels have times."""
    notes: list[str]


def evaluate_fits(
    reader: FeatureReader,
    dataset: Dataset,
    fits: Mapping[str, CrossFit],
    calibrators: Mapping[str, Calibrator],
    *,
    against_background: bool,
    calibrate_without_fold: Callable[[int], Mapping[str, Calibrator]],
    seed: int,
) -> Evaluation:
    """Compute the metrics of every ranking, on the test split if there is one, and otherwise by cross-validation.

    Args:
        calibrators: The final calibrators by ranking, with the default ranking first.
        against_background: Whether only background counts as negative, and not the positives of other events.
        calibrate_without_fold: Returns the calibrators that are fitted without the given fold.
        seed: The seed of the bootstrap.
    """
    if dataset.has_test_split:
        targets, folds = dataset.test, np.zeros(len(dataset.test.examples), int)
        raw_scores = {
            name: score_example_windows(reader, dataset, targets.examples, {0: fit.fitted}, folds)
            for name, fit in fits.items()
        }
        is_learned = np.any([fit.fitted.learned_mask for fit in fits.values()], axis=0)
        models = {
            0: FusedModel(
                detectors={name: fit.fitted for name, fit in fits.items()},
                calibrators=calibrators,
                window_s=dataset.window_s,
            )
        }
    else:
        is_tested = (dataset.folds != NO_VALIDATION_FOLD) & [
            not example.is_reviewed for example in dataset.training.examples
        ]
        targets, folds = dataset.training.select_examples(is_tested), dataset.folds[is_tested]
        raw_scores = {name: list(compress(fit.out_of_fold, is_tested)) for name, fit in fits.items()}
        is_scored = np.isfinite([[windows[0] for windows in scores] for scores in raw_scores.values()])
        is_learned = (
            is_scored.reshape(len(fits), *targets.label_matrix.shape) & (targets.label_matrix == POSITIVE)
        ).any(axis=(0, 1))
        models = {
            fold: FusedModel(
                detectors={name: fit.load_fold_detector(fold) for name, fit in fits.items()},
                calibrators=calibrate_without_fold(fold),
                window_s=dataset.window_s,
            )
            for fold in np.unique(folds).tolist()
        }
    if against_background:
        targets = targets.keep_background_negatives()
    has_both_classes = (targets.label_matrix == POSITIVE).any(axis=0) & (targets.label_matrix == NEGATIVE).any(axis=0)
    durations_s = np.array([get_example_duration(example, dataset.videos) for example in targets.examples])
    test_set = TestSet(
        targets=targets,
        folds=folds,
        testable=is_learned & has_both_classes,
        durations_s=durations_s,
        window_s=dataset.window_s,
    )

    predictions_by_ranking = {name: _compute_predictions(test_set, raw_scores, models, name) for name in calibrators}
    priors = next(iter(calibrators.values())).priors
    measures = {
        name: summarise_ranking(test_set, predictions, priors=priors, seed=seed)
        for name, predictions in predictions_by_ranking.items()
    }
    has_times = any(example.marks_occurrence for example in targets.examples)
    for name, calibrator in calibrators.items():
        for event, threshold in zip(targets.events, calibrator.thresholds, strict=True):
            measures[name]["events"][event]["threshold"] = threshold
    fold_protocol = f"{len(models)} folds, {'averaged' if len(test_set.fold_masks) > 1 else 'pooled'}"
    return Evaluation(
        test_set=test_set,
        protocol="test split" if dataset.has_test_split else fold_protocol,
        models=models,
        predictions=predictions_by_ranking,
        measures=measures,
        occurrences=evaluate_occurrences(reader, dataset, test_set, models, is_learned) if has_times else None,
        notes=list(_iter_warnings(dataset, test_set)),
    )


def _compute_predictions(
    test_set: TestSet, raw_scores: Mapping[str, list[Array]], models: Mapping[int, FusedModel], ranking: str
) -> RankingPredictions:
    calibrators = [models[fold].calibrators[ranking] for fold in test_set.folds.tolist()]
    window_scores = [
        calibrator({name: scores[example_index] for name, scores in raw_scores.items()})
        for example_index, calibrator in enumerate(calibrators)
    ]
    shape = test_set.targets.label_matrix.shape
    return RankingPredictions(
        scores=np.reshape([scores.max(axis=0) for scores in window_scores], shape),
        thresholds=np.reshape([calibrator.thresholds for calibrator in calibrators], shape),
        window_scores=window_scores,
    )


def _iter_warnings(dataset: Dataset, test_set: TestSet) -> Iterator[str]:
    examples, events = test_set.targets.examples, test_set.targets.events
    if no_audio_count := sum(
        dataset.videos[example.id]["status"] not in STATUSES_WITH_FEATURES for example in examples
    ):
        yield f"{no_audio_count} of the {len(examples)} test examples have no audio, and rank last."
    if not dataset.has_test_split and len({example.id for example in examples}) < len(
        set(zip((example.id for example in examples), test_set.folds.tolist(), strict=True))
    ):
        yield "A recording holds most of an event's labels and was split in time, so other videos may score worse."
    if not dataset.has_test_split and (verdict_count := sum(row.is_reviewed for row in dataset.training.examples)):
        yield f"{verdict_count} verdicts are trained on but not tested on, because they were selected by their scores."
    if untested_events := [
        repr(event) for event, testable in zip(events, test_set.testable, strict=True) if not testable
    ]:
        yield (
            f"Not measured: {', '.join(untested_events)}. An event needs a positive to train on, and another positive "
            "(of another group) and a labelled negative to test on."
        )
