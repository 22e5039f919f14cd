"""Generate the lookup keys of labels and of videos. A label matches a video if they share a key."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

from medspark.core.location import Location
from medspark.inputs.datasets.youtube import format_segment_key, infer_segment_keys
from medspark.inputs.labels.label import Label, normalise_name

Row = dict[str, Any]
"""A row of the index, with at least `id` and `uri`."""
LookupKey = tuple[str, str]
"""A (key type, text) pair, such as ("suffix", "dogs/1.mp4")."""

_ROW_NUMBER = re.compile(r"\d{1,6}(\.0)?")


class LabelLookupKeys(NamedTuple):
    """The lookup keys of one label. Each list is in order of preference."""

    by_path: list[LookupKey]
    by_id: list[LookupKey]
    """Empty unless the label has both a path and an id."""
    absolute_path: Location | None
    """The label's path, if it is a URI or starts with `/`, `~/`, `../` or a drive letter."""
    relocation_keys: list[LookupKey]
    """The directory and the suffixes of `absolute_path`, which are used to detect that the videos have moved."""


def can_be_row_number(text: str) -> bool:
    return bool(_ROW_NUMBER.fullmatch(text))


def iter_path_suffixes(path: str) -> Iterator[str]:
    """Yield the suffixes of `path` at component boundaries, from the full path to the file name."""
    components = path.strip("/").split("/")
    return ("/".join(components[start_index:]) for start_index in range(len(components)))


def get_video_path(video: Row) -> str:
    uri = video["uri"]
    return str(Location.parse(uri)) if "%" in uri else uri.removeprefix("file://")


def get_file_stem(path: str) -> str:
    file_name = path.replace("\\", "/").rpartition("/")[2]
    return file_name.rpartition(".")[0] or file_name


def iter_label_keys(labels: Iterable[Label]) -> Iterator[LabelLookupKeys]:
    """Yield the lookup keys of each label. A label with a `reference` has only the key of the referenced id."""
    resolve_symlinks = cache(Location.resolve_symlinks)

    def build_keys(text: str, base_directory: Location | None) -> list[LookupKey]:
        if location := _parse_absolute_path(text, base_directory):
            resolved_path = resolve_symlinks(location.parent) / location.name
            uris = (location.uri,) if resolved_path == location else (location.uri, resolved_path.uri)
            return [*(("uri", uri) for uri in uris), ("absolute_path", normalise_name(str(location)))]
        path = text.replace("\\", "/").removeprefix("./")
        keys = [] if base_directory is None else [("uri", (base_directory / path).uri)]
        for suffix in dict.fromkeys((text, path)):
            keys += [("suffix", suffix), ("stem", suffix), ("normalised_suffix", normalise_name(suffix))]
        if base_directory is not None and "/" in path:
            joined_path = base_directory / path
            if (resolved_path := resolve_symlinks(joined_path.parent) / joined_path.name) != joined_path:
                keys.append(("uri", resolved_path.uri))
        return keys

    for label in labels:
        if label.reference:
            yield LabelLookupKeys(
                by_path=[("id", label.reference.id)], by_id=[], absolute_path=None, relocation_keys=[]
            )
            continue
        text = label.path or label.id
        by_path, by_id, relocation_keys = [("id", text)], [], []
        if label.path and label.id:
            by_id = [("id", label.id), *build_keys(label.id, label.base_directory)]
            if "://" in label.path:  # A manifest may list one file under two ids.
                by_path = [("id_and_uri", f"{label.id} {label.path}"), ("uri", label.path), *by_path]
        if label.is_youtube_segment:
            by_path += [("segment", format_segment_key(text, start_s)) for start_s in (label.start_s, None)]
        for name in (text, *label.aliases) if label.path else (*label.aliases, text):
            by_path += build_keys(name, label.base_directory)
        if location := _parse_absolute_path(text, label.base_directory):
            relocation_keys = [("directory", uri.rpartition("/")[0]) for key_type, uri in by_path if key_type == "uri"]
            relocation_keys += [
                ("relocated_suffix", suffix) for suffix in iter_path_suffixes(normalise_name(str(location)))
            ]
        yield LabelLookupKeys(by_path=by_path, by_id=by_id, absolute_path=location, relocation_keys=relocation_keys)


def _parse_absolute_path(text: str, base_directory: Location | None) -> Location | None:
    path = text.replace("\\", "/")
    if path.startswith(("/", "~/", "../")) or ":/" in path:
        return Location.parse(text if "://" in text else path, base=base_directory)
    return None


class VideoKeyGenerator:
    """Generates a video's lookup keys, and skips the expensive ones that cannot equal any of `requested_keys`."""

    def __init__(self, requested_keys: Iterable[LookupKey]) -> None:
        self._key_types: set[str] = set()
        file_names = set()
        for key_type, text in requested_keys:
            self._key_types.add(key_type)
            file_names.add(text.rpartition("/")[2])
        self._file_names = set(map(normalise_name, file_names))

    def __call__(self, video: Row) -> Iterator[LookupKey]:
        uri, path = video["uri"], get_video_path(video)
        yield from (("id", video["id"]), ("uri", uri), ("id_and_uri", f"{video['id']} {uri}"))
        yield "directory", uri.rpartition("/")[0]
        file_name = path.rpartition("/")[2]
        stem = file_name.rpartition(".")[0] or file_name
        if "segment" in self._key_types:
            yield from (("segment", name) for name in infer_segment_keys(stem))
        if normalise_name(file_name) not in self._file_names and normalise_name(stem) not in self._file_names:
            return
        if "absolute_path" in self._key_types:
            yield "absolute_path", normalise_name(path)
            yield from (("relocated_suffix", suffix) for suffix in iter_path_suffixes(normalise_name(path)))
        if "suffix" in self._key_types:
            for suffix in iter_path_suffixes(path):
                bare_suffix = suffix[: len(suffix) - len(file_name) + len(stem)]
                yield from (("suffix", suffix), ("stem", bare_suffix))
                yield from (
                    ("normalised_suffix", text) for text in {normalise_name(suffix), normalise_name(bare_suffix)}
                )
