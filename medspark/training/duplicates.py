"""Find the indexed videos with the same audio as a labelled one, to prevent leakage between training and test data.

Durations and summary vectors select the candidates, and fingerprints verify them.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from medspark.core.arrays import Array
from medspark.features.fingerprint import compute_middle_fingerprints, is_same_recording
from medspark.features.video_descriptor import compute_summary_distances, unpack_summaries
from medspark.inputs.labels.matching import Row
from medspark.inputs.labels.targets import Example, Targets
from medspark.spark.cluster import Cluster
from medspark.workspace.index_table import read_videos
from medspark.workspace.table import DataFile, Snapshot, Table

_MAX_DISTANCE = 0.9  # Between summaries. Transcoding real clips to MP3 at 11 kHz gave distances up to this.
_MAX_DURATION_GAP_S = 0.3
_MAX_CANDIDATES = 8  # Per labelled video, in addition to its exact duplicates.
_ROW_BATCH_SIZE = 256


class _Candidate(NamedTuple):
    """A possible duplicate of a labelled video. Candidates sort by labelled id, then by ascending distance."""

    labelled_id: str
    distance: float
    """Zero only if the stored summaries and durations are identical."""
    video_id: str
    file: DataFile


@dataclass(frozen=True)
class _LabelledVideos:
    """The labelled videos that have audio, in ascending order of duration."""

    ids: list[str]
    durations: Array
    summaries: Array


def find_duplicates(cluster: Cluster, index: Table, snapshot: Snapshot, labelled: Sequence[Row]) -> dict[str, str]:
    """Map the id of each video that duplicates a `labelled` one, and of that one, to the id of their group."""
    audio_videos = sorted((video for video in labelled if video["summary"]), key=lambda video: video["duration_s"])
    if not audio_videos:
        return {}
    labelled_videos = _LabelledVideos(
        ids=[video["id"] for video in audio_videos],
        durations=np.array([video["duration_s"] for video in audio_videos]),
        summaries=unpack_summaries(pa.array([video["summary"] for video in audio_videos])),
    )
    blocks = cluster.create_dataset(snapshot.files, partial(_find_candidates, index, labelled_videos))
    candidates = blocks.reduce(lambda left, right: _select_nearest_candidates([*left, *right]))
    pairs = [(pair.labelled_id, pair.video_id) for pair in candidates if not pair.distance]
    if unverified := [pair for pair in candidates if pair.distance]:
        files = {file.name: file for file in snapshot.files}
        files_by_id = {video["id"]: files[video["__filename"].rpartition("/")[2]] for video in audio_videos}
        ids_by_file: dict[DataFile, set[str]] = defaultdict(set)
        for pair in unverified:
            ids_by_file[pair.file].add(pair.video_id)
            ids_by_file[files_by_id[pair.labelled_id]].add(pair.labelled_id)
        fingerprints: dict[str, list[Array]] = {}
        for block in cluster.map_items(lambda item: _read_fingerprints(index, *item), list(ids_by_file.items())):
            fingerprints |= block
        pairs += [
            (pair.labelled_id, pair.video_id)
            for pair in unverified
            if is_same_recording(fingerprints[pair.labelled_id], fingerprints[pair.video_id])
        ]
    return _find_connected_components(pairs)


def _find_candidates(index: Table, labelled: _LabelledVideos, file: DataFile) -> list[_Candidate]:
    """Return the videos in `file` whose duration and summary are close to those of a labelled video."""
    rows = index.read_columns(file, ["id", "duration_s", "summary"]).drop_null().sort_by("duration_s")
    candidates = []
    for batch in rows.combine_chunks().to_batches(_ROW_BATCH_SIZE):
        ids, durations = batch["id"].to_pylist(), batch["duration_s"].to_numpy()
        summaries = unpack_summaries(batch["summary"])
        duration_range_s = durations[0] - _MAX_DURATION_GAP_S, durations[-1] + _MAX_DURATION_GAP_S
        start_index, end_index = np.searchsorted(labelled.durations, duration_range_s)
        duration_gaps_s = np.abs(durations[:, None] - labelled.durations[start_index:end_index])
        distances = compute_summary_distances(
            summaries.astype(float), labelled.summaries[start_index:end_index].astype(float)
        )
        distances[(duration_gaps_s > _MAX_DURATION_GAP_S) | (distances > _MAX_DISTANCE)] = np.inf
        # The nearest candidates suffice, because duplicates are grouped transitively afterwards.
        for row, nearest_columns in enumerate(np.argsort(distances, axis=1, kind="stable")[:, : _MAX_CANDIDATES + 1]):
            for column in nearest_columns[np.isfinite(distances[row, nearest_columns])]:
                if ids[row] != labelled.ids[start_index + column]:
                    is_exact = (
                        not duration_gaps_s[row, column]
                        and (summaries[row] == labelled.summaries[start_index + column]).all()
                    )
                    distance = 0.0 if is_exact else round(float(distances[row, column]), 6) + 1e-6
                    candidates.append(_Candidate(labelled.ids[start_index + column], distance, ids[row], file))
    return _select_nearest_candidates(candidates)


def _select_nearest_candidates(candidates: Iterable[_Candidate]) -> list[_Candidate]:
    """Keep every exact duplicate of each labelled video, and its `_MAX_CANDIDATES` nearest other candidates."""
    selected: list[_Candidate] = []
    for (_, is_exact), group in groupby(sorted(candidates), lambda pair: (pair.labelled_id, not pair.distance)):
        selected += islice(group, None if is_exact else _MAX_CANDIDATES)
    return selected


def _read_fingerprints(index: Table, file: DataFile, ids: set[str]) -> dict[str, list[Array]]:
    videos = read_videos(index, file, ["frames"], index.build_id_mask(file, ids))
    return {video.id: compute_middle_fingerprints(video.arrays["frames"]) for video in videos}


def _find_connected_components(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Map each name in `pairs` to the smallest name in its connected component."""
    from scipy.cluster.hierarchy import DisjointSet  # Executors import this module, and do not need this.

    components = DisjointSet()
    for left, right in pairs:
        components.add(left)
        components.add(right)
        components.merge(left, right)
    return {name: names[0] for names in map(sorted, components.subsets()) for name in names}


def merge_duplicate_groups(targets: Targets, duplicate_groups: Mapping[str, str]) -> Targets:
    """Return `targets` with the cross-validation groups of duplicate videos merged."""
    first_groups: dict[str, str] = {}
    duplicates = [example for example in targets.examples if example.id in duplicate_groups]
    merged_groups = _find_connected_components(
        (first_groups.setdefault(duplicate_groups[duplicate.id], duplicate.group), duplicate.group)
        for duplicate in duplicates
    )
    examples = tuple(
        example._replace(group=merged_groups.get(example.group, example.group)) for example in targets.examples
    )
    return Targets(targets.events, examples, targets.label_matrix)


def find_cross_split_duplicates(examples: Sequence[Example], duplicate_groups: Mapping[str, str]) -> Array:
    """Return a mask of the examples to drop because a duplicate is in another split or explicit fold.

    Each group of duplicates stays in the test split if it occurs there, and otherwise in the first of its folds.
    """

    def get_split_key(example: Example) -> tuple[bool, bool, str]:
        return not example.is_test, not example.fold, "" if example.is_test else example.fold

    split_keys: dict[str, list[tuple[bool, bool, str]]] = defaultdict(list)
    for example in examples:
        split_keys[duplicate_groups.get(example.id, example.id)].append(get_split_key(example))
    return np.array(
        [
            get_split_key(example) != min(split_keys[duplicate_groups.get(example.id, example.id)])
            for example in examples
        ],
        bool,
    )
