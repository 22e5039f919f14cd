"""Render an evaluation as one HTML page, without scripts or external resources."""

from base64 import b64encode
from collections.abc import Mapping
from typing import NamedTuple

import jinja2
import numpy as np

from medspark.core.arrays import Array
from medspark.core.formatting import format_timestamp
from medspark.core.results import IndexTotals, MetricsDocument
from medspark.evaluation.aggregate import RankingPredictions, TestSet, compute_confusion_matrix
from medspark.evaluation.assessment import MIN_SKILL_FAIRLY, MIN_SKILL_WELL, build_assessments
from medspark.evaluation.charts import build_charts, format_timeline_points
from medspark.evaluation.metrics import replace_nan_scores
from medspark.evaluation.operating_points import format_missing_labels, round_score_down
from medspark.evaluation.settings import ReportSettings
from medspark.inputs.labels.targets import IGNORED, NEGATIVE, POSITIVE

_MAX_CONFUSION_MATRIX_EVENTS = 60  # A larger matrix is unreadable.


class ReportExample(NamedTuple):
    """A test example that the report shows for an event, under the heading `category`."""

    event_index: int
    category: str
    example_index: int


class ExampleDetails(NamedTuple):
    """The timeline and the audio excerpt of a `ReportExample`. Times are in seconds from the start of the video."""

    video: str
    first_s: float = 0
    last_s: float = 0
    """With `first_s`, the extent of the example."""
    start_s: float = 0
    end_s: float = 0
    """With `start_s`, the span of the strongest evidence."""
    timeline: Array | None = None
    """(segments,): the log-likelihood ratio minus the threshold. None if the example has no score."""
    mp3: bytes | None = None


def select_report_examples(
    test_set: TestSet, predictions: RankingPredictions, settings: ReportSettings
) -> list[ReportExample]:
    """Select the top true positives, misses and false alarms of the events with the lowest recall.

    If an event has no misses or no false alarms, the correct examples nearest to the threshold are selected instead,
    under a different heading.
    """
    examples, max_per_category = [], settings.cases
    for event_index in _sort_events_by_recall(test_set, predictions)[: settings.events]:
        order = np.argsort(-replace_nan_scores(predictions.scores[:, event_index]), kind="stable")
        labels, detected = test_set.targets.label_matrix[order, event_index], predictions.detected[order, event_index]
        true_positives = order[(labels == POSITIVE) & detected]
        false_negatives = order[(labels == POSITIVE) & ~detected]
        false_positives = order[(labels == NEGATIVE) & detected]
        true_negatives = order[(labels == NEGATIVE) & ~detected]
        categories = [
            ("Best finds", true_positives),
            ("Worst misses", false_negatives[::-1])
            if len(false_negatives)
            else ("No misses; the weakest finds", true_positives[max_per_category:][::-1]),
            ("Worst false alarms", false_positives)
            if len(false_positives)
            else ("No false alarms; the closest calls", true_negatives),
        ]
        examples += [
            ReportExample(event_index=event_index, category=category, example_index=int(example_index))
            for category, example_indices in categories
            for example_index in example_indices[:max_per_category]
        ]
    return examples


def render_report(
    metrics: MetricsDocument,
    corpus: IndexTotals,
    test_set: TestSet,
    predictions_by_ranking: Mapping[str, RankingPredictions],
    details_by_example: Mapping[ReportExample, ExampleDetails],
    settings: ReportSettings,
) -> str:
    """Return the HTML of the report.

    Args:
        corpus: The totals of the index.
        predictions_by_ranking: The first entry is the default ranking. Only the comparison of detectors uses the
            others.
        details_by_example: The examples to show, in order.
    """
    (default_ranking, predictions), targets = next(iter(predictions_by_ranking.items())), test_set.targets
    assessments = build_assessments(test_set, predictions, metrics["detectors"][default_ranking]["events"])
    shown_event_indices, sections = _sort_events_by_recall(test_set, predictions)[: settings.events], {}
    for event_index in (
        assessment.event_index for assessment in assessments if assessment.event_index in shown_event_indices
    ):
        is_counted = targets.label_matrix[:, event_index] != IGNORED
        scores = {
            ranking: ranking_predictions.scores[is_counted, event_index]
            for ranking, ranking_predictions in predictions_by_ranking.items()
        }
        examples = [
            {
                **details._asdict(),
                "category": example.category,
                "score": float(predictions.scores[example.example_index, event_index]),
                "detected": bool(predictions.detected[example.example_index, event_index]),
                "labels": [
                    targets.events[label_index]
                    for label_index in np.flatnonzero(targets.label_matrix[example.example_index] == POSITIVE)
                ],
            }
            for example, details in details_by_example.items()
            if example.event_index == event_index
        ]
        curves = (
            build_charts(targets.label_matrix[is_counted, event_index] == POSITIVE, scores)
            if test_set.testable[event_index]
            else []
        )
        sections[event_index] = {"name": targets.events[event_index], "charts": curves, "examples": examples}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("medspark.evaluation", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        format_timeline_points=format_timeline_points,
        encode_base64=lambda data: b64encode(data).decode(),
        format_metric=_format_metric,
        format_timestamp=format_timestamp,
    )
    environment.filters.update(round_score_down=round_score_down, format_missing_labels=format_missing_labels)
    confusion_matrix = (
        compute_confusion_matrix(test_set, predictions).tolist()
        if len(targets.events) <= _MAX_CONFUSION_MATRIX_EVENTS
        else None
    )
    return environment.get_template("report.html").render(
        {"occurrences": None, **metrics},
        corpus=corpus,
        default_ranking=default_ranking,
        events=targets.events,
        assessments=assessments,
        grades={"well": MIN_SKILL_WELL, "fairly": MIN_SKILL_FAIRLY},
        confusion_matrix=confusion_matrix,
        sections=sections,
    )


def _sort_events_by_recall(test_set: TestSet, predictions: RankingPredictions) -> list[int]:
    """Return the event indices in ascending order of recall. Untestable events come last."""
    is_positive = test_set.targets.label_matrix == POSITIVE
    recall = (is_positive & predictions.detected).sum(axis=0) / np.maximum(is_positive.sum(axis=0), 1)
    return np.lexsort([recall, ~test_set.testable]).tolist()


def _format_metric(value: float | None) -> str:
    return "-" if value is None or np.isnan(value) else f"{value:.3f}"
