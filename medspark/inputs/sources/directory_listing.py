"""List the files of directories and object store prefixes."""

import os
import stat
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.core.object_stores import iter_s3_listing
from medspark.inputs.sources.skipped_names import classify_directory_name

NOT_MEDIA = (
    r"(?i)(\.(txt|md|rst|log|csv|tsv|json|jsonl|xml|ya?ml|toml|ini|cfg|html?|css|js|py|pyc|ipynb|sh|bat|exe|dll|so"
    r"|pdf|docx?|xlsx?|pptx?|od[tsp]|rtf|jpe?g|png|gif|bmp|tiff?|webp|hei[cf]|avif|svg|ico|psd|dng|cr2|nef|arw|thm"
    r"|xmp|aae|srt|vtt|ass|ssa|sub|idx|nfo|cue|lrc|m3u8?|pls|url|lnk|zip|gz|bz2|xz|zst|tar|tgz|7z|rar|db|sqlite"
    r"|parquet|npy|npz|safetensors|crc|md5|sha1|sha256|tmp|bak|part|crdownload|lock"
    # Sidecar files of downloaders, cameras, editors and labelling tools:
    r"|description|ttml|dfxp|srv[123]|json3|sbv|smi|sami|scc|ytdl|part-Frag\d+|aria2|torrent|mhtml|webloc|desktop|jfif"
    r"|cpi|bdm|mpl|moi|modd|moff|ifo|bup|gpx|plist|sfk|pek|pkf|asd|reapeaks|textgrid|eaf|jams|lab|rttm)"
    r"|(^|/)(\.DS_Store|\.git[a-z]*|\.keep|\._[^/]*|_SUCCESS|README|LICENSE))$"
)
"""Matches known non-media file names. All other files are decoded, so an unusual extension cannot hide a video."""

MISSING = "missing"
"""The revision of a file that is listed and cannot be found."""


class FileEntry(NamedTuple):
    """A file and its revision (`size:modification time`), which changes when the file is modified."""

    location: Location
    size: int
    revision: str
    target: Location | None = None
    """The real path, if a directory listing reached the file through a symlink."""


class SkippedDirectory(NamedTuple):
    location: Location
    reason: str


def _make_entry(location: Location, size: int, modified_ns: int, target: Location | None = None) -> FileEntry:
    return FileEntry(location=location, size=size, revision=f"{size}:{modified_ns}", target=target)


def make_missing_entry(location: Location) -> FileEntry:
    return FileEntry(location=location, size=0, revision=MISSING)


def stat_file(location: Location) -> FileEntry:
    """Return the file's entry. A missing file has the revision `MISSING`, so the index can record the failure."""
    try:
        if location.is_local:
            stat_result = os.stat(location.path)
            return _make_entry(location, stat_result.st_size, stat_result.st_mtime_ns)
        info = location.get_file_info()
        return _make_entry(location, info.size, info.mtime_ns) if info.is_file else make_missing_entry(location)
    except OSError, ValueError:
        return make_missing_entry(location)


def scan_directory(directory: Location) -> Iterator[FileEntry | Location]:
    """Yield an entry for each file directly in `directory`, and the location of each subdirectory."""
    return _scan_children(directory, recursive=False)


def _scan_children(directory: Location, *, recursive: bool) -> Iterator[FileEntry | Location]:
    try:
        yield from _scan_disk(directory) if directory.is_local else _scan_store(directory, recursive=recursive)
    except OSError as error:
        raise UserError(f"{directory} cannot be listed: {error.strerror or error}") from None


def walk_files(directory: Location, excluded_directory: Location | None = None) -> Iterator[FileEntry]:
    """Yield the files below `directory`, except in `excluded_directory`, recycle bins, snapshots and system data."""
    children = walk_tree(
        directory, lambda child: "skip" if child == excluded_directory else classify_directory_name(child.name)
    )
    return (child for child in children if isinstance(child, FileEntry))


def walk_tree(
    root: Location, get_skip_reason: Callable[[Location], str | None]
) -> Iterator[FileEntry | SkippedDirectory]:
    """Yield the files below `root`. A directory for which `get_skip_reason` gives a reason is yielded instead."""
    if not root.is_local:
        yield from _walk_store(root, get_skip_reason)
        return
    for child in scan_directory(root):
        if isinstance(child, FileEntry):
            yield child
        elif reason := get_skip_reason(child):
            yield SkippedDirectory(location=child, reason=reason)
        else:
            yield from walk_tree(child, get_skip_reason)


def _walk_store(
    root: Location, get_skip_reason: Callable[[Location], str | None]
) -> Iterator[FileEntry | SkippedDirectory]:
    """Walk an object store prefix with one flat listing, which takes a request per 1,000 objects at any depth."""

    @lru_cache(4096)
    def find_skipped_ancestor(directory: Location) -> SkippedDirectory | None:
        if len(directory.path) <= len(root.path):
            return None
        if ancestor := find_skipped_ancestor(directory.parent):
            return ancestor
        reason = get_skip_reason(directory)
        return SkippedDirectory(location=directory, reason=reason) if reason else None

    reported_directories = set()
    for child in _scan_children(root, recursive=True):
        if isinstance(child, FileEntry):
            if (skipped := find_skipped_ancestor(child.location.parent)) is None:
                yield child
            elif skipped not in reported_directories:
                reported_directories.add(skipped)
                yield skipped


def _scan_disk(directory: Location) -> Iterator[FileEntry | Location]:
    real_directory = directory.resolve_symlinks()
    with os.scandir(directory.path) as children:
        for child in children:
            location = directory / child.name
            try:
                stat_result = child.stat()
            except OSError:  # A dangling symlink.
                yield make_missing_entry(location)
                continue
            if stat.S_ISREG(stat_result.st_mode):
                target = location.resolve_symlinks() if child.is_symlink() else real_directory / child.name
                yield _make_entry(
                    location, stat_result.st_size, stat_result.st_mtime_ns, None if target == location else target
                )
            elif stat.S_ISDIR(stat_result.st_mode) and not _is_symlink_cycle(location, child):
                yield location


def _is_symlink_cycle(directory: Location, child: os.DirEntry[str]) -> bool:
    """Return whether `child`, whose location is `directory`, is a symlink to one of its ancestors."""
    if not child.is_symlink():
        return False
    target = directory.resolve_symlinks()
    while directory != directory.parent:
        directory = directory.parent
        if directory.resolve_symlinks() == target:
            return True
    return False


def _scan_store(directory: Location, *, recursive: bool) -> Iterator[FileEntry | Location]:
    is_s3 = directory.scheme == "s3"
    for info in (
        iter_s3_listing(directory.path, recursive=recursive) if is_s3 else directory.list_directory(recursive=recursive)
    ):
        location = directory.with_path(info.path)
        yield _make_entry(location, info.size, info.mtime_ns) if info.is_file else location
