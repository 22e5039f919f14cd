"""Map the absolute paths of one label source to the current locations of its videos."""

import os
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from medspark.core.location import Location
from medspark.inputs.labels.label import normalise_name
from medspark.inputs.labels.lookup_keys import LookupKey, Row, get_video_path, iter_path_suffixes

MatchesByKey = Mapping[LookupKey, list[Row]]
"""The first two videos that match each lookup key."""


class PrefixRewrite(NamedTuple):
    """A directory move, as the old and the new prefix of normalised paths."""

    old: str
    new: str


def find_copies(location: Location, matches_by_key: MatchesByKey) -> list[Row] | None:
    """Return the videos with the name and size of the local file `location`, or None if sizes are unavailable."""
    if not location.is_local or not os.path.isfile(location.path):
        return None
    _, same_name_videos = _find_longest_suffix(_normalise_path(str(location)), matches_by_key)
    sizes = [video.get("revision", "").partition(":")[0] for video in same_name_videos]
    if not all(map(str.isdecimal, sizes)):
        return None
    return [
        video
        for video, size in zip(same_name_videos, sizes, strict=True)
        if int(size) == os.path.getsize(location.path)
    ]


def resolve_moved_paths(locations: Collection[Location], matches_by_key: MatchesByKey) -> dict[Location, list[Row]]:
    """Return the candidate videos for each path of a label source in which no path matches literally.

    The paths below one directory move together. A path with no video at its rewritten location is treated as deleted,
    even if another video has the same file name.
    """
    paths = {location: _normalise_path(str(location)) for location in locations}
    votes = _count_votes(set(paths.values()), matches_by_key)
    # Among the rewrites of a prefix, the one with the most votes is inserted last, and so is retained.
    rewrite_by_prefix = {
        rewrite.old: rewrite for rewrite in sorted(votes, key=lambda rewrite: (votes[rewrite], rewrite))
    }
    rewrites = {path: _find_outermost_rewrite(path, rewrite_by_prefix) for path in paths.values()}
    path_counts = Counter(rewrites.values())
    videos = {}
    for path, rewrite in rewrites.items():
        if rewrite is None:
            _, same_name_videos = _find_longest_suffix(path, matches_by_key)
            videos[path] = same_name_videos if len(same_name_videos) > 1 else []
            continue
        suffix = path[len(rewrite.old) :]
        same_name_videos = matches_by_key["relocated_suffix", suffix]
        exact_matches = [
            video for video in same_name_videos if _normalise_path(get_video_path(video)) == rewrite.new + suffix
        ]
        is_unambiguous = len(same_name_videos) < 2 or (exact_matches and 2 * votes[rewrite] > path_counts[rewrite])
        videos[path] = exact_matches if is_unambiguous else same_name_videos
    # If two directories were merged, two paths may map to one video. Neither is then matched.
    claim_counts = Counter(rows[0]["id"] for rows in videos.values() if len(rows) == 1)
    conflicting_paths = {path for path, rows in videos.items() if len(rows) == 1 and claim_counts[rows[0]["id"]] > 1}
    return {location: [] if path in conflicting_paths else videos[path] for location, path in paths.items()}


def _count_votes(paths: Collection[str], matches_by_key: MatchesByKey) -> dict[PrefixRewrite, int]:
    """Count the paths that match exactly one video under each rewrite.

    A rewrite is discarded if its only evidence is a single file with the same name in another directory.
    """
    votes: Counter[PrefixRewrite] = Counter()
    destination_counts: Counter[str] = Counter()
    directory_preserving_rewrites = set()
    for path in paths:
        suffix, videos = _find_longest_suffix(path, matches_by_key)
        if len(videos) == 1:
            rewrite = PrefixRewrite(
                old=path.removesuffix(suffix), new=_normalise_path(get_video_path(videos[0])).removesuffix(suffix)
            )
            votes[rewrite] += 1
            destination_counts[rewrite.new] += 1
            if "/" in suffix:
                directory_preserving_rewrites.add(rewrite)
    return {
        rewrite: count
        for rewrite, count in votes.items()
        if rewrite in directory_preserving_rewrites or destination_counts[rewrite.new] > 1
    }


def _find_outermost_rewrite(path: str, rewrite_by_prefix: Mapping[str, PrefixRewrite]) -> PrefixRewrite | None:
    prefixes = (path.removesuffix(suffix) for suffix in iter_path_suffixes(path))
    return next((rewrite_by_prefix[prefix] for prefix in prefixes if prefix in rewrite_by_prefix), None)


def _find_longest_suffix(path: str, matches_by_key: MatchesByKey) -> tuple[str, list[Row]]:
    return next(
        (
            (suffix, matches_by_key["relocated_suffix", suffix])
            for suffix in iter_path_suffixes(path)
            if matches_by_key["relocated_suffix", suffix]
        ),
        ("", []),
    )


def _normalise_path(path: str) -> str:
    return normalise_name(path).strip("/")
