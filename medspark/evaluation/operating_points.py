"""Operating points: recall and false alarms per hour at a threshold, and the score that gives a target precision."""

from dataclasses import dataclass
from decimal import ROUND_FLOOR, Decimal
from math import ceil, floor, log10

import numpy as np

from medspark.core.arrays import Array
from medspark.core.measures import OperatingPoint

PRECISIONS = (0.9, 0.5)
TOO_FEW_LABELS, NOT_REACHED = "too few labels", "not reached"

_MIN_POSITIVES = 5
_PSEUDO_FALSE_ALARMS = 0.5  # Jeffreys' estimate: zero false alarms among a few negatives is weak evidence.


def round_score_down(score: float) -> float:
    """Round down to three decimals, or to two significant digits of the distance to 0 or 1 if that is finer.

    As a `min_score`, the result keeps the hit that has `score`.
    """
    distance = min(score, 1 - score)
    decimal_count = max(3, 1 - floor(log10(distance))) if distance > 0 else 3
    return float(Decimal(repr(score)).quantize(Decimal(10) ** -decimal_count, ROUND_FLOOR))


def format_missing_labels(point: OperatingPoint) -> str:
    """Format the label counts that a `TOO_FEW_LABELS` point needs: "2 more positives and 340 more negatives"."""
    counts = {"positive": point["missing_positives"], "negative": point["missing_negatives"]}
    return " and ".join(f"{count:,} more {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count)


@dataclass(frozen=True, kw_only=True)
class Trials:
    """One event's test scores: one per positive example, and one per window of each negative example."""

    positives: Array
    negatives: Array
    """The window scores of each negative example in time order, with a NaN separator after each example."""
    negative_count: float
    """The number of negative trials: 1 for a short video, and duration / window length for a long one."""
    negative_hours: float

    def count_false_alarms(self, threshold: float | Array) -> int:
        """Count the runs of consecutive windows that reach `threshold`, which is a scalar or one value per window."""
        return int(
            np.count_nonzero(np.diff(self.negatives >= threshold, prepend=False) & (self.negatives >= threshold))
        )

    def compute_false_alarms_per_hour(self, threshold: float | Array) -> float | None:
        return self.count_false_alarms(threshold) / self.negative_hours if self.negative_hours else None

    def find_operating_point(self, precision: float, prior: float) -> OperatingPoint:
        """Return the lowest score that gives `precision`, with its recall and false alarms, or else a `reason`.

        At a prior p, a recall R and a false-alarm rate F, the precision is pR / (pR + (1 - p)F). F counts half a false
        alarm more than were observed.
        """

        def count_missing_negatives(recall: float, false_alarm_count: int) -> int:
            max_rate = prior * recall * (1 - precision) / ((1 - prior) * precision)
            return max(ceil((false_alarm_count + _PSEUDO_FALSE_ALARMS) / max_rate - 1 - self.negative_count), 0)

        point = OperatingPoint(
            precision=precision,
            score=None,
            recall=None,
            false_alarms_per_hour=None,
            reason=TOO_FEW_LABELS,
            missing_positives=max(_MIN_POSITIVES - len(self.positives), 0),
            missing_negatives=count_missing_negatives(1, 0),
        )
        if point["missing_positives"] or point["missing_negatives"]:
            return point
        for score in map(round_score_down, np.unique(self.positives[np.isfinite(self.positives)]).tolist()):
            recall, false_alarm_count = float(np.mean(self.positives >= score)), self.count_false_alarms(score)
            missing_count = count_missing_negatives(recall, false_alarm_count)
            if not missing_count:
                rate = self.compute_false_alarms_per_hour(score)
                return point | {"score": score, "recall": recall, "false_alarms_per_hour": rate, "reason": None}
            if not false_alarm_count:  # Higher scores only lower the recall.
                return point | {"missing_negatives": missing_count}
        return point | {"reason": NOT_REACHED}
