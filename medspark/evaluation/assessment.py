"""Grade each event from its metrics, and suggest which labels would improve it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from medspark.core.arrays import Array
from medspark.core.measures import EventMeasures
from medspark.evaluation.aggregate import MIN_TEST_POSITIVES, RankingPredictions, TestSet
from medspark.inputs.labels.targets import NEGATIVE, POSITIVE

MIN_SKILL_WELL, MIN_SKILL_FAIRLY = 0.8, 0.5
"""The minimum skill for each grade, where skill = min(recall, (AP - chance AP) / (1 - chance AP))."""

_MIN_ERROR_RATIO = 0.2  # Misses or false alarms get advice from this fraction of the event's positives.


class EventAssessment(NamedTuple):
    event_index: int
    name: str
    grade: str
    """`well`, `fairly`, `poorly` or `unmeasured`."""
    skill: float
    measures: EventMeasures
    true_positive_count: int
    false_alarm_count: int
    """The number of negative examples that reach the threshold."""
    advice: list[str]


def build_assessments(
    test_set: TestSet, predictions: RankingPredictions, measures_by_event: dict[str, EventMeasures]
) -> list[EventAssessment]:
    """Return an assessment of every event, in ascending order of skill. Untestable events come last."""
    targets, assessments = test_set.targets, []
    for event_index, name in enumerate(targets.events):
        measures = measures_by_event[name]
        labels = targets.label_matrix[:, event_index]
        detected = predictions.detected[:, event_index]
        true_positive_count = int((detected & (labels == POSITIVE)).sum())
        is_false_alarm = detected & (labels == NEGATIVE)
        if test_set.testable[event_index]:
            recall, ap, chance_ap = measures["recall"], measures["ap"], measures["chance_ap"]
            assert recall is not None and ap is not None and chance_ap is not None
            skill = min(recall, (ap - chance_ap) / (1 - chance_ap))
            grade = "well" if skill >= MIN_SKILL_WELL else "fairly" if skill >= MIN_SKILL_FAIRLY else "poorly"
            confusion_counts = (targets.label_matrix[is_false_alarm] == POSITIVE).sum(axis=0)
            advice = list(
                _iter_advice(
                    measures["positives"],
                    true_positive_count,
                    int(is_false_alarm.sum()),
                    confusion_counts,
                    targets.events,
                )
            )
        else:
            skill, grade = np.inf, "unmeasured"
            advice = ["Label more videos that have it, and some that do not, so that some can be held out for a test."]
        assessments.append(
            EventAssessment(
                event_index=event_index,
                name=name,
                grade=grade,
                skill=skill,
                measures=measures,
                true_positive_count=true_positive_count,
                false_alarm_count=int(is_false_alarm.sum()),
                advice=advice,
            )
        )
    return sorted(assessments, key=lambda assessment: assessment.skill)


def _iter_advice(
    positive_count: int,
    true_positive_count: int,
    false_alarm_count: int,
    confusion_counts: Array,
    events: Sequence[str],
) -> Iterator[str]:
    """Yield the advice for one event. `confusion_counts` (events,) counts its false alarms by their true event."""
    if positive_count < MIN_TEST_POSITIVES:
        yield f"Label more examples: a test set with only {positive_count} is unreliable."
    if positive_count - true_positive_count >= _MIN_ERROR_RATIO * positive_count:
        yield "Add examples like those that it missed, or accept a lower score."
    if confusion_counts.max() >= max(2, false_alarm_count / 2):
        yield f"Label more of “{events[int(confusion_counts.argmax())]}”, which is confused with it."
    elif false_alarm_count >= _MIN_ERROR_RATIO * positive_count:
        yield "Reject its false alarms in a review, or require a higher score."
