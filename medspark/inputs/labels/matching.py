"""Match each label to an indexed video."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.inputs.labels.label import Label, normalise_name
from medspark.inputs.labels.lookup_keys import (
    LabelLookupKeys,
    LookupKey,
    VideoKeyGenerator,
    can_be_row_number,
    get_file_stem,
    get_video_path,
    iter_label_keys,
)
from medspark.inputs.labels.lookup_keys import Row as Row
from medspark.inputs.labels.path_relocation import MatchesByKey, find_copies, resolve_moved_paths

log = logging.getLogger(__name__)

MAX_UNMATCHED_FRACTION = 0.1


def match_labels_to_videos(labels: Sequence[Label], videos: Iterable[Row]) -> list[Row | None]:
    """Return each label's video, or None. `videos` is iterated once, and only the matching rows are retained.

    In order of preference, a label matches by id, absolute path, path suffix, path suffix without the extension, and
    case-insensitive path. If a label has both an id and a path, the path takes precedence. A label that has a `binding`
    matches only the id and revision of its `reference`. An ambiguous label raises `UserError`.
    """
    all_keys = list(iter_label_keys(labels))
    matches_by_key: dict[LookupKey, list[Row]] = {
        key: []
        for label_keys in all_keys
        for key in chain(label_keys.by_path, label_keys.by_id, label_keys.relocation_keys)
    }
    generate_video_keys = VideoKeyGenerator(matches_by_key)
    for video in videos:
        for key in generate_video_keys(video):
            if key in matches_by_key and len(matches_by_key[key]) < 2:
                matches_by_key[key].append(video)

    indices_by_source = defaultdict(list)
    for label_index, label in enumerate(labels):
        if not label.binding:
            indices_by_source[label.source_index].append(label_index)
    matched_videos = [_get_bound_video(label, matches_by_key) for label in labels]
    exact_match_ids = {
        video["id"]
        for label_keys in all_keys
        if label_keys.absolute_path
        for video in _find_first_matches(label_keys.by_path, matches_by_key)
    }
    exact_match_ids.update(video["id"] for video in matched_videos if video)
    for label_indices in indices_by_source.values():
        source_labels = [labels[label_index] for label_index in label_indices]
        source_keys = [all_keys[label_index] for label_index in label_indices]
        path_matches = _match_by_path(source_labels, source_keys, matches_by_key, exact_match_ids)
        candidates = _combine_id_and_path_matches(
            source_labels, source_keys, path_matches, matches_by_key, generate_video_keys
        )
        for label_index, candidate_videos in zip(label_indices, candidates, strict=True):
            matched_videos[label_index] = _get_unique_match(labels[label_index], candidate_videos)
    return matched_videos


def _get_bound_video(label: Label, matches_by_key: MatchesByKey) -> Row | None:
    """Return the video of a bound label, unless a concurrent `index` has replaced it since the label was bound."""
    if label.binding != "bound" or label.reference is None:
        return None
    revision = label.reference.revision
    return next(
        (video for video in matches_by_key["id", label.reference.id] if video.get("revision", revision) == revision),
        None,
    )


def _find_matching_key(keys: Iterable[LookupKey], matches_by_key: MatchesByKey) -> LookupKey:
    """Return the first of `keys` that matches a video, or ("", "")."""
    return next((key for key in keys if matches_by_key[key]), ("", ""))


def _find_first_matches(keys: Iterable[LookupKey], matches_by_key: MatchesByKey) -> list[Row]:
    return matches_by_key.get(_find_matching_key(keys, matches_by_key), [])


def _match_by_path(
    source_labels: Sequence[Label],
    source_keys: Sequence[LabelLookupKeys],
    matches_by_key: MatchesByKey,
    exact_match_ids: set[str],
) -> list[list[Row]]:
    """Return the videos that each label of one source matches by its path, or by its id if it has no path.

    `exact_match_ids` has the ids of the bound videos, and of those that any source names by their current absolute
    path.
    """
    literal_matches = _match_literal_paths(source_labels, source_keys, matches_by_key)
    missing_paths = {
        label_keys.absolute_path
        for label_keys, videos in zip(source_keys, literal_matches, strict=True)
        if label_keys.absolute_path and not videos
    }
    if not missing_paths:
        return literal_matches
    relocated_matches = (
        resolve_moved_paths(missing_paths, matches_by_key)
        if _has_moved(source_keys, literal_matches, matches_by_key)
        else {}
    )
    if _is_deletion(relocated_matches, exact_match_ids):
        relocated_matches = {}
    copy_matches = {
        location: videos for location in missing_paths if (videos := find_copies(location, matches_by_key)) is not None
    }
    for label, label_keys in zip(source_labels, source_keys, strict=True):
        if (
            label_keys.absolute_path in relocated_matches
            and label_keys.absolute_path not in copy_matches
            and len(relocated_matches[label_keys.absolute_path]) == 1
        ):
            video = Location.parse(relocated_matches[label_keys.absolute_path][0]["uri"])
            log.warning("%s: assuming that the videos have moved; this one is now %s.", label.source_position, video)
            break
    relocated_matches.update(copy_matches)
    return [
        relocated_matches.get(label_keys.absolute_path, videos) if label_keys.absolute_path else videos
        for label_keys, videos in zip(source_keys, literal_matches, strict=True)
    ]


def _is_deletion(relocated_matches: Mapping[Location, list[Row]], exact_match_ids: set[str]) -> bool:
    """Return whether an apparent move is a deleted directory whose sibling has videos with the same file names.

    This is the case if another source matches those videos at their current paths, or if the old directory still exists
    next to the new one.
    """
    for old_path, videos in relocated_matches.items():
        if len(videos) == 1:
            is_sibling_directory = Location.parse(videos[0]["uri"]).parent.parent == old_path.parent.parent
            is_emptied = old_path.is_local and os.path.isdir(old_path.parent.path) and not os.path.exists(old_path.path)
            if is_sibling_directory and (is_emptied or videos[0]["id"] in exact_match_ids):
                return True
    return False


def _match_literal_paths(
    source_labels: Sequence[Label], source_keys: Sequence[LabelLookupKeys], matches_by_key: MatchesByKey
) -> list[list[Row]]:
    """Return the videos that each label of one source matches without relocation.

    If most paths are relative to the source's directory, all are treated as such: a path suffix then matches no video
    outside that directory.
    """
    selected_keys = [_find_matching_key(label_keys.by_path, matches_by_key) for label_keys in source_keys]
    matches = [matches_by_key.get(key, []) for key in selected_keys]
    base_relative_count = sum(
        key_type == "uri" and not label_keys.absolute_path
        for (key_type, _), label_keys in zip(selected_keys, source_keys, strict=True)
    )
    if 2 * base_relative_count > len(source_labels):
        for label_index, (label, (key_type, _)) in enumerate(zip(source_labels, selected_keys, strict=True)):
            if label.base_directory and key_type in ("suffix", "normalised_suffix"):
                directory_uri = label.base_directory.uri.rstrip("/") + "/"
                if not any(video["uri"].startswith(directory_uri) for video in matches[label_index]):
                    matches[label_index] = []
    return matches


def _has_moved(
    source_keys: Sequence[LabelLookupKeys], literal_matches: Sequence[list[Row]], matches_by_key: MatchesByKey
) -> bool:
    """Return whether at least half of the labels have absolute paths, and none of their directories is indexed."""
    absolute_matches = [
        (label_keys, videos)
        for label_keys, videos in zip(source_keys, literal_matches, strict=True)
        if label_keys.absolute_path
    ]
    return 2 * len(absolute_matches) >= len(source_keys) and not any(
        videos or any(matches_by_key[key] for key in label_keys.relocation_keys if key[0] == "directory")
        for label_keys, videos in absolute_matches
    )


def _combine_id_and_path_matches(
    source_labels: Sequence[Label],
    source_keys: Sequence[LabelLookupKeys],
    path_matches: list[list[Row]],
    matches_by_key: MatchesByKey,
    generate_video_keys: VideoKeyGenerator,
) -> list[list[Row]]:
    """Return each label's videos, after using its id to disambiguate or replace its `path_matches`."""
    labels_with_ids = [
        (label, label_keys, videos)
        for label, label_keys, videos in zip(source_labels, source_keys, path_matches, strict=True)
        if label_keys.by_id
    ]
    if not labels_with_ids:
        return path_matches
    has_path_match = any(videos for _, _, videos in labels_with_ids)
    ids_are_row_numbers = any(
        len(videos) == 1
        and can_be_row_number(label.id)
        and _find_first_matches(label_keys.by_id, matches_by_key) != videos
        for label, label_keys, videos in labels_with_ids
    )

    def choose_matches(label: Label, label_keys: LabelLookupKeys, videos: list[Row]) -> list[Row]:
        is_number = can_be_row_number(label.id)
        if is_number and ids_are_row_numbers:
            return videos if label.path else []
        if not label_keys.by_id:
            return videos
        id_matches = matches_by_key["id", label.id]
        if len(videos) > 1:
            is_candidate = id_matches and (
                id_matches[0] in videos
                or _find_matching_key(label_keys.by_path, matches_by_key) in generate_video_keys(id_matches[0])
            )
            return id_matches if is_candidate else videos
        if videos:
            if id_matches and id_matches != videos and videos[0]["uri"] != label.path:
                raise UserError(
                    f"{label.source_position}: the id {label.id!r} belongs to {Location.parse(id_matches[0]['uri'])}, "
                    f"but the path names {Location.parse(videos[0]['uri'])}. Correct one of them."
                )
            return videos
        if is_number:
            label_stem = normalise_name(get_file_stem(label.path))
            has_same_stem = id_matches and normalise_name(get_file_stem(get_video_path(id_matches[0]))) == label_stem
            return id_matches if has_same_stem and not has_path_match else []
        # If no path matches, the path column has other data, such as titles, and the ids may be file names.
        return id_matches if has_path_match else _find_first_matches(label_keys.by_id, matches_by_key)

    return list(map(choose_matches, source_labels, source_keys, path_matches, strict=True))


def _get_unique_match(label: Label, videos: Sequence[Row]) -> Row | None:
    if len(videos) > 1:
        first, second = (Location.parse(video["uri"]) for video in videos)
        raise UserError(
            f"{label.source_position}: {label.path or label.id!r} matches several videos, "
            f"such as {first} and {second}. "
            "Use a longer path; or, if one is a copy, run `medspark index NEW --moved-from OLD`."
        )
    return videos[0] if videos else None


class LabelledVideoFilter:
    """A predicate: whether any label may match a video, evaluated independently of the other videos."""

    def __init__(self, labels: Iterable[Label]) -> None:
        labels = list(labels)
        self._keys: set[LookupKey] = set()
        for label, label_keys in zip(labels, iter_label_keys(labels), strict=True):
            self._keys.update(label_keys.by_path, () if can_be_row_number(label.id) else label_keys.by_id)
            if label_keys.absolute_path and not (
                label_keys.absolute_path.is_local and label_keys.absolute_path.is_file()
            ):
                self._keys.update(key for key in label_keys.relocation_keys if key[0] == "relocated_suffix")
        self._generate_video_keys = VideoKeyGenerator(self._keys)

    def __call__(self, video: Row) -> bool:
        return not self._keys.isdisjoint(self._generate_video_keys(video))


def report_unmatched(labels: Sequence[Label], videos: Sequence[Row | None], subject: str = "label rows") -> str | None:
    """Return a warning about the labels that match no video, or None if all match.

    Raise `UserError` if more than `MAX_UNMATCHED_FRACTION` of the labels are unmatched, not counting inactive ones.

    Args:
        videos: Each label's video, as returned by `match_labels_to_videos`.
        subject: The plural noun for the labels in the message.
    """
    unmatched_labels = [label for label, video in zip(labels, videos, strict=True) if video is None]
    if not unmatched_labels:
        return None
    unmatched_labels.sort(key=lambda label: label.binding == "inactive")
    event_counts = Counter(label.event or "background" for label in unmatched_labels)
    event_summary = f" ({', '.join(f'{event}: {count}' for event, count in sorted(event_counts.items()))})"
    if not any(label.event for label in labels):
        event_summary = ""
    first_label = unmatched_labels[0]
    message = (
        f"{len(unmatched_labels)} of {len(labels)} {subject} match no indexed video{event_summary}. "
        f"The first is {first_label.path or first_label.id!r} ({first_label.source_position})."
    )
    inactive_count = sum(label.binding == "inactive" for label in unmatched_labels)
    if len(unmatched_labels) - inactive_count > MAX_UNMATCHED_FRACTION * len(labels):
        raise UserError(f"{message} Index those videos, or correct the rows.")
    if inactive_count:
        message += f" {inactive_count} of them are stored, and apply again if the labelled audio is indexed again."
    return message
