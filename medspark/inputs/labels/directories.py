"""Labels from a directory tree: EVENT/file, SPLIT/EVENT/file or EVENT/SPLIT/file."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Literal, NamedTuple

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.inputs.labels.label import Label
from medspark.inputs.labels.value_parsing import parse_event_name
from medspark.inputs.sources.directory_listing import FileEntry, walk_files
from medspark.inputs.sources.path_filter import Exclusions, PathFilter

log = logging.getLogger(__name__)

_SPLIT_DIRECTORY = re.compile(
    r"(?i)((?P<train>train(ing)?)|(?P<test>test(ing)?|eval(uation)?)|(?P<validation>val(id|idate|idation)?|dev(elopment)?))"
    r"([_ -]?(set|split|data|audio|videos?|clips))?"
)


class _MediaFile(NamedTuple):
    entry: FileEntry
    directories: list[str]
    """The names of the directories between the root and the file."""


def read_directory_labels(root: Location, label_sources: Sequence[Location], max_count: int) -> Iterator[Label]:
    """Yield a label for each of the first `max_count` media files below `root`.

    `label_sources` lists all label sources, since sibling directories such as `train/` and `test/` are splits.
    """
    files = list(islice(_iter_media_files(root.resolve_symlinks()), max_count))
    if not files:
        raise UserError(f"{root} names no videos: a labels directory needs a subdirectory of videos per event.")
    split_level = _find_split_level(root, files)
    if split_level is None:
        split_names = [other.name for other in label_sources if other.parent == root.parent]
        if not _has_train_and_held_out_split(split_names):
            split_names = []
    else:
        split_names = [name for file in files for name in file.directories[split_level : split_level + 1]]
    splits = _assign_splits(root, split_names)
    unlabelled_files = []
    for entry, directories in files:
        split = splits.get(root.name, "") if split_level is None else ""
        if split_level is not None and len(directories) > split_level and directories[split_level] in splits:
            split = splits[directories.pop(split_level)]
        if not directories:
            unlabelled_files.append(entry.location)
            continue
        yield Label(
            source_position=str(entry.location),
            path=entry.location.uri,
            event=parse_event_name(directories[0]),
            split=split,
            aliases=(entry.target.uri,) if entry.target else (),
        )
    if unlabelled_files:
        log.warning(
            "%d files are in no event directory and get no label, such as %s.",
            len(unlabelled_files),
            unlabelled_files[0],
        )


def _iter_media_files(root: Location) -> Iterator[_MediaFile]:
    """Yield the media files in subdirectories of `root`, including symlinks: two links can give a video two events."""
    path_filter = PathFilter(root=root, exclusions=Exclusions(root=root))
    for entry in walk_files(root):
        directories = str(entry.location).removeprefix(str(root)).strip("/").split("/")[:-1]
        if directories and not path_filter.get_file_skip_reason(entry.location, None):
            yield _MediaFile(entry=entry, directories=directories)


def _classify_split(name: str) -> str | None:
    match = _SPLIT_DIRECTORY.fullmatch(name)
    return next(split_type for split_type, text in match.groupdict().items() if text) if match else None


def _has_train_and_held_out_split(names: Iterable[str]) -> bool:
    """Return whether `names` include two split types. A single split name may be an event: `train` is a vehicle."""
    return len(set(map(_classify_split, set(names))) - {None}) > 1


def _find_split_level(root: Location, files: Sequence[_MediaFile]) -> int | None:
    """Return the depth of the directories that are splits, 0 or 1, or None if there are none."""
    prefixes = {tuple(file.directories[:2]) for file in files}
    top_names = {prefix[0] for prefix in prefixes}
    events = {prefix[1] for prefix in prefixes if len(prefix) > 1 and _classify_split(prefix[0])}
    if all(map(_classify_split, top_names)) and len(top_names) > 1 and not events:
        raise UserError(
            f"{root} has only split directories ({', '.join(sorted(top_names))}), with no event directories in them. "
            "Arrange the files as SPLIT/EVENT/file, or pass a table with `path`, `event` and `split`."
        )
    if events and (all(map(_classify_split, top_names)) or _has_train_and_held_out_split(top_names)):
        for prefix in sorted(prefixes):
            if len(prefix) > 1 and prefix[1] in events and not _classify_split(prefix[0]):
                raise UserError(
                    f"{root / prefix[0]} contains the event directory {prefix[1]!r}, but {prefix[0]!r} is not a known "
                    "split. Move its files into `train`, `validation` or `test`."
                )
        return 0
    return 1 if _has_train_and_held_out_split(prefix[1] for prefix in prefixes if len(prefix) > 1) else None


def _assign_splits(root: Location, names: Iterable[str]) -> dict[str, Literal["", "train", "test"]]:
    """Map each split directory's name to `train` or `test`.

    Validation data is the test split if there is a training split and no test split. Otherwise it is training data,
    since training creates its own validation folds.
    """
    split_types = {name: split_type for name in sorted(set(names)) if (split_type := _classify_split(name))}
    test_type = "test" if "test" in split_types.values() or "train" not in split_types.values() else "validation"
    splits: dict[str, Literal["", "train", "test"]] = {}
    for name, split_type in split_types.items():
        splits[name] = "test" if split_type == test_type else "train"
        if split_type == "validation":
            log.warning("%s: the directory %r is used as %s data.", root, name, splits[name])
    return splits
