"""Data augmentation: mix short positive clips into background segments, in the feature domain.

Without it, a detector can separate clean clips from the background by their lack of noise alone.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from medspark.core.arrays import Arrays
from medspark.core.hashing import hash_to_uint64
from medspark.detectors.protocol import Corpus
from medspark.features.layout import ROWS_PER_S, SEGMENT_S, slice_arrays_by_time
from medspark.features.segment_columns import LOUDNESS, compute_mean_level
from medspark.inputs.labels.targets import NEGATIVE, POSITIVE, Example
from medspark.ml.folds import NO_VALIDATION_FOLD
from medspark.training.dataset import Dataset
from medspark.training.reader import FeatureReader
from medspark.training.windowing import get_example_duration
from medspark.workspace.index_table import VideoFeatures

_MAX_CLIP_DURATION_S, _MAX_BACKGROUND_DURATION_S = 12, 30
_MAX_CLIPS_PER_EVENT, _MIXUPS_PER_CLIP, _MAX_BACKGROUND_COUNT = 50, 2, 100
_MARGIN_S = 2  # Background kept on each side of the clip.
_GAIN_RANGE_DB = (3, 18)  # The ratio of the clip's mean power to the background's.


class MixupExample(NamedTuple):
    """A synthetic training example: one clip mixed into one background segment."""

    example: Example
    """The clip and its margins, in a synthetic video that exists only while the examples are encoded."""
    source_index: int
    """The clip's index among the training examples. The mixup has the clip's labels."""
    fold: int
    background: Example
    offset_s: float
    """The clip's start time within the background segment."""
    gain_db: float


def plan_mixups(dataset: Dataset, unreadable_ids: frozenset[str], seed: int) -> list[MixupExample]:
    """Draw a background segment, an offset and a gain for each mixup of each short clip.

    A mixup never combines two folds, so no audio is in both the training and the validation data of a fold. Videos in
    `unreadable_ids` are skipped.
    """
    backgrounds = [
        (background, fold)
        for background, fold in _sample_backgrounds(dataset, seed)
        if background.id not in unreadable_ids
    ]
    if not backgrounds:
        return []
    median_background_s = float(
        np.median([get_example_duration(background, dataset.videos) for background, _ in backgrounds])
    )
    mixups = []
    for source_index in _select_clips(dataset, median_background_s, seed):
        clip, fold = dataset.training.examples[source_index], int(dataset.folds[source_index])
        if clip.id in unreadable_ids:
            continue
        clip_s = get_example_duration(clip, dataset.videos)
        rng = np.random.default_rng(hash_to_uint64(seed, "overlay", clip.id))
        candidates = [
            (background, max(fold, background_fold))
            for background, background_fold in backgrounds
            if (fold == background_fold or NO_VALIDATION_FOLD in (fold, background_fold))
            and get_example_duration(background, dataset.videos) >= clip_s + 1
        ]
        for candidate_index in rng.permutation(len(candidates))[:_MIXUPS_PER_CLIP]:
            background, joint_fold = candidates[candidate_index]
            offset_s = (
                rng.uniform(0, get_example_duration(background, dataset.videos) - clip_s - 1) // SEGMENT_S * SEGMENT_S
            )
            example = clip._replace(
                id=f"{clip.id} over {background.key}",
                start_s=max(offset_s - _MARGIN_S, 0),
                end_s=offset_s + clip_s + _MARGIN_S,
            )
            mixups.append(
                MixupExample(example, source_index, joint_fold, background, offset_s, rng.uniform(*_GAIN_RANGE_DB))
            )
    return mixups


def _sample_backgrounds(dataset: Dataset, seed: int) -> list[tuple[Example, int]]:
    """Return a seeded sample of labelled or pseudo-negative background segments, each with its fold."""
    training = dataset.training
    is_background = (training.label_matrix == NEGATIVE).all(axis=1) & ~dataset.build_unusable_mask(training.examples)
    backgrounds = list(
        zip(training.select_examples(is_background).examples, dataset.folds[is_background].tolist(), strict=True)
    )
    labelled_ids = {example.id for example in training.examples}
    for example, fold in zip(dataset.pseudo_negatives, dataset.pseudo_negative_folds, strict=True):
        # The pseudo-negative of an unlabelled video is a single window, so extend it to the whole video.
        backgrounds.append((example if example.id in labelled_ids else example._replace(start_s=0.0, end_s=None), fold))
    sampled_backgrounds = sorted(backgrounds, key=lambda pair: hash_to_uint64(seed, "bed", pair[0].key))[
        :_MAX_BACKGROUND_COUNT
    ]
    return [
        (
            background._replace(
                end_s=background.start_s
                + min(get_example_duration(background, dataset.videos), _MAX_BACKGROUND_DURATION_S)
            ),
            fold,
        )
        for background, fold in sampled_backgrounds
    ]


def _select_clips(dataset: Dataset, median_background_s: float, seed: int) -> list[int]:
    """Return the indices of the short whole-file positives to mix.

    An event is included if the median duration of its positives is at most half of `median_background_s`.
    """
    training = dataset.training
    durations_s = np.array([get_example_duration(example, dataset.videos) for example in training.examples])
    is_whole_file = np.array([not example.start_s and example.end_s is None for example in training.examples])
    clip_indices: set[int] = set()
    for is_positive in (
        training.mask_examples(dataset.build_unusable_mask(training.examples)).label_matrix == POSITIVE
    ).T:
        if is_positive.any() and np.median(durations_s[is_positive]) <= median_background_s / 2:
            example_indices = np.flatnonzero(
                is_positive & is_whole_file & (durations_s <= _MAX_CLIP_DURATION_S)
            ).tolist()
            example_indices.sort(
                key=lambda example_index: hash_to_uint64(seed, "clip", training.examples[example_index].id)
            )
            clip_indices.update(example_indices[:_MAX_CLIPS_PER_EVENT])
    return sorted(clip_indices)


def read_videos_with_mixups(
    reader: FeatureReader,
    dataset: Dataset,
    columns: Sequence[str],
    examples: Sequence[Example],
    mixups: Sequence[MixupExample],
) -> Corpus:
    """Return the videos of `examples`, with each clip followed by the synthetic videos of its `mixups`."""
    rows = [dataset.videos[example.id] for example in examples]
    if not mixups:
        return reader.load_videos(columns, rows)
    columns = list(dict.fromkeys(["segments", "frames", *columns]))
    backgrounds = _read_backgrounds(reader, dataset, columns, {mixup.background for mixup in mixups})
    mixups_by_clip_id = defaultdict(list)
    for mixup in mixups:
        mixups_by_clip_id[dataset.training.examples[mixup.source_index].id].append(mixup)

    def append_mixups(block: Iterable[VideoFeatures]) -> Iterator[VideoFeatures]:
        for video in block:
            yield video
            for mixup in mixups_by_clip_id[video.id]:
                yield VideoFeatures(
                    id=mixup.example.id, arrays=_mix_into_background(backgrounds[mixup.background], video.arrays, mixup)
                )

    return reader.load_videos(columns, rows).map(append_mixups)


def _read_backgrounds(
    reader: FeatureReader, dataset: Dataset, columns: Sequence[str], backgrounds: set[Example]
) -> Mapping[Example, Arrays]:
    def slice_backgrounds(block: Iterable[VideoFeatures]) -> dict[Example, Arrays]:
        return {
            background: video.slice_time(background.start_s, background.end_s).arrays
            for video in block
            for background in backgrounds
            if background.id == video.id
        }

    blocks = (
        reader.load_videos(columns, (dataset.videos[background.id] for background in backgrounds))
        .map(slice_backgrounds)
        .collect()
    )
    return {background: arrays for block in blocks for background, arrays in block.items()}


def _mix_into_background(background: Arrays, clip: Arrays, mixup: MixupExample) -> Arrays:
    """Return a copy of the `background` features with `clip` mixed in at the mixup's offset and gain."""
    from medspark.features.mixing import mix_features  # Imported lazily, because it loads numba.

    clip_level, background_level = (
        compute_mean_level(arrays_by_name["segments"][:, LOUDNESS]) for arrays_by_name in (clip, background)
    )
    covered_background = slice_arrays_by_time(
        background, mixup.offset_s, mixup.offset_s + len(clip["segments"]) * SEGMENT_S
    )
    result = {name: rows.copy() for name, rows in background.items()}
    for name, rows in mix_features(covered_background, clip, background_level - clip_level + mixup.gain_db).items():
        start_row = int(mixup.offset_s * ROWS_PER_S[name])
        result[name][start_row : start_row + len(rows)] = rows
    return result
