"""Score rows of the moment index, either by a query vector or by the encoder's classes.

Raw scores are cosine similarities or log-odds. A search calls the fast `compute_max_scores` for every video, and then
`find_spans` for the candidates only.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from medspark.core.arrays import Array
from medspark.core.peaks import find_peak_intervals
from medspark.features.fingerprint import QueryFingerprint, mark_copies
from medspark.features.layout import SEGMENT_S
from medspark.features.moments.classes import CLASS_COUNT, decode_class_timelines, dequantise_log_odds
from medspark.features.moments.vectors import QUANTISATION_SCALE, VECTOR_DIM
from medspark.retrieval.moment_index import Row, flatten_binary_column

SOUND_THRESHOLD = 0.3

_VECTOR_BATCH_SIZE = 2048  # As float32, a batch fits in the CPU cache.


class ScoredSpan(NamedTuple):
    event: str | None
    raw_score: float
    start_s: float
    end_s: float


class Timeline(NamedTuple):
    """Scores over time. Both arrays have the shape (steps,), and `times_s` holds the midpoints in seconds."""

    times_s: Array
    scores: Array


class _PeakParameters(NamedTuple):
    """The positional arguments of `find_peak_intervals`, on the scale of the raw scores."""

    min_score: float
    max_drop: float
    plateau_score: float
    merge_steps: int


def compute_log_odds(probability: float) -> float:
    return float(np.log(probability / (1 - probability)))


def compute_sigmoid(raw_scores: Array) -> Array:
    return np.exp(-np.logaddexp(0, -raw_scores))


_COSINE_PEAK_PARAMETERS = _PeakParameters(min_score=0.25, max_drop=0.15, plateau_score=0.75, merge_steps=2)
_FEEDBACK_PEAK_PARAMETERS = _PeakParameters(
    min_score=compute_log_odds(0.05), max_drop=1, plateau_score=0, merge_steps=2
)
_SOUND_PEAK_PARAMETERS = _PeakParameters(
    min_score=compute_log_odds(0.02), max_drop=2, plateau_score=compute_log_odds(SOUND_THRESHOLD) - 0.5, merge_steps=4
)


@dataclass(frozen=True, kw_only=True)
class VectorRanker:
    """Scores each window by cosine similarity to `weights` (64,) or, if `bias` is set, by a logistic regression."""

    weights: Array
    bias: float | None = None
    event: str | None = None
    excerpts: Sequence[QueryFingerprint] = ()
    """The fingerprints of the query's clips. Windows that contain a copy of one rank first."""
    class_ranker: SoundRanker | None = None
    """In a search for several sounds, the ranker that assigns an event to each hit."""

    model: ClassVar[str | None] = None
    scan_column: ClassVar[str] = "vectors"

    @property
    def spans_columns(self) -> tuple[str, ...]:
        return ("vectors", "levels", "fingerprint", *(self.class_ranker.spans_columns if self.class_ranker else ()))

    @property
    def threshold(self) -> float | None:
        return None if self.bias is None else 0.5

    def convert_raw_scores(self, raw_scores: Array) -> Array:
        """Return cosine similarities clipped to [-1, 1], or probabilities if `bias` is set."""
        return raw_scores.clip(-1, 1) if self.bias is None else compute_sigmoid(raw_scores)

    def score_windows(self, row: Row) -> Array:
        """Return the raw scores (windows,) of one video, raised where a window contains a copy of a query clip."""
        raw_scores = self._compute_raw_scores(self._compute_dot_products(row["vectors"]))
        for excerpt in self.excerpts:
            mark_copies(
                raw_scores, excerpt, np.frombuffer(row["fingerprint"], np.uint8), np.frombuffer(row["levels"], np.int8)
            )
        return raw_scores

    def compute_max_scores(self, column: pa.Array) -> Array:
        """Return the maximum raw score (videos,) of each row in a chunk of `scan_column`."""
        quantised_vectors, offsets = flatten_binary_column(column, np.int8)
        return self._compute_raw_scores(
            np.maximum.reduceat(self._compute_dot_products(quantised_vectors), offsets // VECTOR_DIM)
        )

    def _compute_dot_products(self, quantised_vectors: bytes | Array) -> Array:
        """Return the dot products (windows,) of `quantised_vectors` with the weights, in units of `_weight_step`.

        The weights are rounded to integers, so that the sums are exact and independent of a vector's index in a batch.
        """
        vectors = np.frombuffer(quantised_vectors, np.int8).reshape(-1, VECTOR_DIM)
        weights = (self.weights / self._weight_step).round().astype(np.float32)
        products, buffer = np.empty(len(vectors), np.float32), np.empty((_VECTOR_BATCH_SIZE, VECTOR_DIM), np.float32)
        for start_index in range(0, len(vectors), _VECTOR_BATCH_SIZE):
            batch = vectors[start_index : start_index + _VECTOR_BATCH_SIZE]
            buffer[: len(batch)] = batch
            np.dot(buffer[: len(batch)], weights, out=products[start_index : start_index + len(batch)])
        return products

    @property
    def _weight_step(self) -> float:
        return float(np.linalg.norm(self.weights)) / 2**16 or 1.0

    def _compute_raw_scores(self, products: Array) -> Array:
        return products.astype(float) * (self._weight_step / QUANTISATION_SCALE) + (self.bias or 0)

    def compute_timeline(self, row: Row) -> Timeline:
        scores = self.convert_raw_scores(self.score_windows(row))
        return Timeline(times_s=np.arange(len(scores)) + 0.5, scores=scores)

    def find_spans(self, row: Row, *, occurrences: bool) -> list[ScoredSpan]:
        """Return the occurrences in `row` if `occurrences` is set, and otherwise its highest-scoring window."""
        timeline, parameters = (
            self.score_windows(row),
            _COSINE_PEAK_PARAMETERS if self.bias is None else _FEEDBACK_PEAK_PARAMETERS,
        )
        if occurrences:
            peaks = [
                peak for peak in find_peak_intervals(timeline, *parameters).tolist() if peak[0] >= parameters.min_score
            ]
        else:
            peaks = [(timeline.max(), timeline.argmax(), timeline.argmax() + 1)]
        spans = [
            _create_span(self.event, score, start_index - 1, stop_index + 1, row)
            for score, start_index, stop_index in peaks
        ]
        return self.class_ranker.assign_events(spans, row) if self.class_ranker else spans


@dataclass(frozen=True, kw_only=True)
class SoundRanker:
    """Scores each segment by the class head's log-odds for some of its classes."""

    classes: dict[int, str]
    """The event name to report, by class index."""
    model: str | None = None
    """The name of the encoder, for the `model` column of the hits."""

    threshold: ClassVar[float | None] = SOUND_THRESHOLD
    scan_column: ClassVar[str] = "class_peaks"
    spans_columns: ClassVar[tuple[str, ...]] = ("class_timelines",)

    def convert_raw_scores(self, raw_scores: Array) -> Array:
        return compute_sigmoid(raw_scores)

    def compute_max_scores(self, column: pa.Array) -> Array:
        """Return the maximum raw score (videos,) of each row in a chunk of `scan_column`."""
        return dequantise_log_odds(
            flatten_binary_column(column, np.uint8)[0].reshape(-1, CLASS_COUNT)[:, list(self.classes)].max(axis=1)
        )

    def compute_timeline(self, row: Row) -> Timeline:
        scores = compute_sigmoid(decode_class_timelines(row["class_timelines"], list(self.classes)).max(axis=0))
        return Timeline(times_s=(np.arange(len(scores)) + 0.5) * SEGMENT_S, scores=scores)

    def assign_events(self, spans: list[ScoredSpan], row: Row) -> list[ScoredSpan]:
        """Return `spans`, each with the event of its highest-scoring class. Ties use the maximum over the video."""
        timelines, events = (
            decode_class_timelines(row["class_timelines"], list(self.classes)),
            list(self.classes.values()),
        )

        def find_top_event(span: ScoredSpan) -> str:
            span_timelines = timelines[:, int(span.start_s / SEGMENT_S) : ceil(span.end_s / SEGMENT_S)]
            return events[np.lexsort((timelines.max(axis=1), span_timelines.max(axis=1, initial=-np.inf)))[-1]]

        return [span._replace(event=find_top_event(span)) for span in spans]

    def find_spans(self, row: Row, *, occurrences: bool) -> list[ScoredSpan]:
        """Return the occurrences of each event if `occurrences` is set, and otherwise the highest-scoring span."""
        timelines, events = (
            decode_class_timelines(row["class_timelines"], list(self.classes)),
            list(self.classes.values()),
        )
        parameters = _SOUND_PEAK_PARAMETERS if occurrences else _SOUND_PEAK_PARAMETERS._replace(min_score=np.inf)
        spans = [
            # YAMNet's input window extends half a segment beyond each side of the scored segment.
            _create_span(event, score, (start_index - 0.5) * SEGMENT_S, (stop_index + 0.5) * SEGMENT_S, row)
            for event in dict.fromkeys(events)
            for score, start_index, stop_index in find_peak_intervals(
                timelines[[class_event == event for class_event in events]].max(axis=0), *parameters
            ).tolist()
        ]
        if occurrences:
            return [span for span in spans if span.raw_score >= parameters.min_score]
        return [max(spans, key=lambda span: span.raw_score)]


Ranker = VectorRanker | SoundRanker


def _create_span(event: str | None, raw_score: float, start_s: float, end_s: float, row: Row) -> ScoredSpan:
    """Return a span that is clipped to the duration of the video in `row`."""
    end_s = round(float(min(end_s, row["duration_s"])), 2)
    return ScoredSpan(event=event, raw_score=float(raw_score), start_s=float(max(start_s, 0)), end_s=end_s)
