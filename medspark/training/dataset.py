"""The dataset: labels joined to one snapshot of the index, and split into training and test examples."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from medspark.core.arrays import Array
from medspark.core.errors import UserError
from medspark.core.hashing import hash_to_uint64
from medspark.core.location import Location
from medspark.core.option_names import format_option
from medspark.inputs.labels.label import Label
from medspark.inputs.labels.matching import Row, match_labels_to_videos, report_unmatched
from medspark.inputs.labels.reading import read_labels
from medspark.inputs.labels.targets import POSITIVE, Example, Targets, build_targets
from medspark.inputs.settings import CorpusSettings
from medspark.ml.folds import assign_folds
from medspark.spark.cluster import Cluster
from medspark.training.duplicates import find_cross_split_duplicates, find_duplicates, merge_duplicate_groups
from medspark.training.time_split import split_dominant_recordings
from medspark.training.unlabelled import UnlabelledPool, sample_unlabelled_videos
from medspark.training.windowing import choose_window, sample_gap_negatives, split_long_negatives
from medspark.workspace.index_table import STATUSES_WITH_FEATURES
from medspark.workspace.table import Snapshot, Table

_INDEX_COLUMNS = ("id", "uri", "revision", "status", "duration_s", "music_ratio", "summary", "__filename")
_SAMPLE_FRACTION, _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 0.025, 500, 20_000


@dataclass(frozen=True, kw_only=True)
class Dataset:
    labelled: Targets
    """All labelled examples."""
    training: Targets
    test: Targets
    folds: Array
    """The fold of each training example."""
    pseudo_negatives: tuple[Example, ...]
    """Presumed background: gaps between timed labels, and unlabelled windows if too little background is labelled."""
    pseudo_negative_folds: list[int]
    required_unlabelled_count: int
    """The number of unlabelled windows to draw as pseudo-negatives."""
    unlabelled: UnlabelledPool
    sample_size: int
    """The number of unlabelled windows that calibration scores."""
    audio_video_count: int
    """The number of indexed videos that have audio."""
    window_s: float
    """Examples longer than twice this are scored in windows of this length. 0 disables windowing."""
    videos: Mapping[str, Row]
    """The index's metadata columns for every example and every video of `unlabelled`, by id."""
    held_out_ids: list[str]
    """The test videos and their duplicates, which are excluded from all training."""
    research_ids: list[str] | None
    """The only videos that front ends may train on, if `corpus.research_set` is set."""
    max_music_ratio: float
    notes: list[str]

    @property
    def has_test_split(self) -> bool:
        return bool(self.held_out_ids)

    def build_unusable_mask(self, examples: Sequence[Example]) -> Array:
        """Return a mask of the `examples` that training excludes because they have no audio or are music."""
        return np.array([not _is_usable(self.videos[example.id], self.max_music_ratio) for example in examples], bool)


def resolve_dataset(
    cluster: Cluster,
    index: Table,
    snapshot: Snapshot,
    labels: Sequence[Label],
    *,
    settings: CorpusSettings,
    max_music_ratio: float,
    window_s: float | None,
    seed: int,
) -> Dataset:
    """Match `labels` to indexed videos, keep duplicates within one split and fold, and assign the folds.

    Args:
        max_music_ratio: Videos with a higher music ratio are excluded from training.
        window_s: The scoring window. None derives it from the durations of the positive examples.
    """
    matched_videos = match_labels_to_videos(labels, _iter_index_rows(index, snapshot)) if labels else []
    warnings = [report_unmatched(labels, matched_videos)]
    videos = {video["id"]: video for video in matched_videos if video}
    labelled = build_targets(labels, matched_videos)
    test_ids = {example.id for example in labelled.examples if example.is_test}
    reviewed_ids = {
        video["id"] for label, video in zip(labels, matched_videos, strict=True) if video and label.is_verdict
    }
    if reviewed_test_count := len(reviewed_ids & test_ids):
        warnings.append(f"{reviewed_test_count} reviewed videos are in the test split: their verdicts are ignored.")
    if settings.events_only:
        labelled = labelled.select_examples(~labelled.background)

    duplicate_groups = find_duplicates(cluster, index, snapshot, list(videos.values()))
    labelled = merge_duplicate_groups(labelled, duplicate_groups)
    is_leak = find_cross_split_duplicates(labelled.examples, duplicate_groups)
    if is_leak.any():
        first_location = Location.parse(videos[labelled.examples[is_leak.argmax()].id]["uri"])
        warnings.append(
            f"Examples that duplicate a video of the test split or of another fold are excluded: "
            f"{is_leak.sum()}, such as {first_location}."
        )
    test_groups = {duplicate_groups[video_id] for video_id in test_ids.intersection(duplicate_groups)}
    is_test = np.array([example.is_test for example in labelled.examples], bool)
    training = labelled.select_examples(~is_test & ~is_leak)

    window_s = choose_window(training, videos) if window_s is None else window_s
    training_windows, _ = split_long_negatives(training, videos, window_s)
    gap_negatives = [] if settings.events_only else sample_gap_negatives(training, videos, window_s, seed)
    background = [*training_windows.select_examples(training_windows.background).examples, *gap_negatives]
    background_count = sum(_is_usable(videos[example.id], max_music_ratio) for example in background)
    needs_background = bool(labels) and background_count < settings.background / 2 and not settings.events_only
    required_count = settings.background - background_count if needs_background else 0
    fold_count = settings.inner_folds if test_ids else settings.folds
    training, split_ids = split_dominant_recordings(training, fold_count)
    folds = assign_folds(training, fold_count, seed) if training.examples else np.empty(0, int)

    sample_size = int(np.clip(_SAMPLE_FRACTION * snapshot.row_count, _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE))
    excluded_ids = {*videos, *duplicate_groups} - {example.id for example in training.examples}
    candidates = _iter_index_rows(index, snapshot) if labels and not settings.events_only else ()
    unlabelled = sample_unlabelled_videos(
        (row for row in candidates if row["id"] not in excluded_ids and _is_usable(row, max_music_ratio)),
        training.examples,
        max_count=max(sample_size, required_count),
        window_s=window_s,
        seed=seed,
    )
    videos |= {row["id"]: row for row in unlabelled.videos}
    # Audio around a verdict often has the event too. It is drawn only from a recording that was split in time, whose
    # background would otherwise be learned as the event, or if there is no other audio.
    timed_ids = {example.id for example in gap_negatives}
    unsplit_ids = {example.id for example in training.examples} - split_ids
    weighted_windows = unlabelled.draw_windows(required_count, timed_ids | unsplit_ids) or unlabelled.draw_windows(
        required_count, timed_ids
    )
    pseudo_negatives = (*gap_negatives, *(window for window, _ in weighted_windows))

    research_ids = None
    if settings.research_set is not None:
        research_labels = read_labels(settings.research_set, needs_event=False)
        research_videos = match_labels_to_videos(research_labels, _iter_index_rows(index, snapshot))
        warnings.append(report_unmatched(research_labels, research_videos))
        research_ids = sorted({video["id"] for video in research_videos if video})

    return Dataset(
        labelled=labelled,
        training=training,
        test=labelled.select_examples(is_test),
        folds=folds,
        pseudo_negatives=pseudo_negatives,
        pseudo_negative_folds=assign_unlabelled_folds(pseudo_negatives, training, folds, seed),
        required_unlabelled_count=required_count,
        unlabelled=unlabelled,
        sample_size=sample_size,
        audio_video_count=index.to_dataset(snapshot).count_rows(filter=pc.field("status").isin(STATUSES_WITH_FEATURES)),
        window_s=window_s,
        videos=videos,
        held_out_ids=sorted(
            test_ids.union(video_id for video_id, group in duplicate_groups.items() if group in test_groups)
        ),
        research_ids=research_ids,
        max_music_ratio=max_music_ratio,
        notes=[warning for warning in warnings if warning],
    )


def assign_unlabelled_folds(windows: Sequence[Example], training: Targets, folds: Array, seed: int) -> list[int]:
    """Return each window's fold: that of the nearest training example in its video, or else a seeded one."""
    starts_and_folds = defaultdict(list)
    for example, fold in zip(training.examples, folds.tolist(), strict=True):
        starts_and_folds[example.id].append((example.start_s, fold))
    fold_count = int(folds.max(initial=0)) + 1
    return [
        min(starts_and_folds[window.id], key=lambda pair: abs(pair[0] - window.start_s))[1]
        if window.id in starts_and_folds
        else hash_to_uint64(seed, "fold", window.id) % fold_count
        for window in windows
    ]


def _iter_index_rows(index: Table, snapshot: Snapshot) -> Iterator[Row]:
    for batch in index.scan_columns(_INDEX_COLUMNS, snapshot):
        yield from batch.to_pylist()


def _is_usable(video: Row, max_music_ratio: float) -> bool:
    return video["status"] in STATUSES_WITH_FEATURES and video["music_ratio"] <= max_music_ratio


def check_trainable(dataset: Dataset) -> Iterable[str]:
    """Yield warnings about unusable examples and rare events. Raises UserError if no event is trainable."""
    training = dataset.training
    is_unusable = dataset.build_unusable_mask(training.examples)
    if is_unusable.any():
        reason = "have no audio or are music" if dataset.max_music_ratio < 1 else "have no audio"
        first_location = Location.parse(dataset.videos[training.examples[is_unusable.argmax()].id]["uri"])
        yield (
            f"{is_unusable.sum()} of the {len(is_unusable)} training examples {reason}, "
            f"and are excluded, such as {first_location}."
        )
    positive_counts = (training.label_matrix[~is_unusable] == POSITIVE).sum(axis=0)
    if not positive_counts.any():
        raise UserError("No event has a training example with audio: label some videos outside the test split.")
    counts_by_event = dict(zip(training.events, positive_counts, strict=True))
    for event in (event for event, count in counts_by_event.items() if not count):
        yield f"The event {event!r} has no training example with audio, so it gets no scores."
    if rare_events := [repr(event) for event, count in counts_by_event.items() if 0 < count < 3]:
        yield f"Only one or two training examples have {', '.join(rare_events)}. Label more, or fix the spelling."
    trainable_events, _ = training.mask_examples(is_unusable).select_trainable_events()
    if not len(trainable_events) and not dataset.pseudo_negatives:
        raise UserError(
            f"No negative examples for {', '.join(map(repr, training.events))} among the "
            f"{int((~is_unusable).sum())} usable training examples. Add rows with an empty `event` or another event "
            f"to {format_option('labels')}, or index unlabelled videos."
        )
