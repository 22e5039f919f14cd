"""List videos from YFCC100M's metadata: 100 million headerless lines, of which 0.8% are videos."""

import re
from collections.abc import Callable, Iterator
from functools import partial

import pyarrow as pa

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.core.option_names import format_option
from medspark.inputs.sources.directory_listing import FileEntry, stat_file
from medspark.inputs.sources.listing import ListingBatch, build_listing_table

_FIELD_COUNT, _FIELD_COUNT_WITHOUT_HASH = 25, 23
_PARTITION_BYTES, _READ_BYTES = 512 << 20, 16 << 20
_VIDEO_LINE_END = re.compile(rb"\t1\r?\n")
_VIDEO_DIRECTORIES = ("data/videos/mp4", "videos/mp4", "mp4")
_TYPICAL_VIDEO_BYTES = 3 << 20


def _open_decompressed(location: Location) -> pa.NativeFile:
    return location.filesystem.open_input_stream(location.path, compression="detect")


def is_metadata(location: Location) -> bool:
    try:
        with _open_decompressed(location) as file:
            fields = file.read(1 << 16).partition(b"\n")[0].rstrip(b"\r").split(b"\t")
    except OSError, UnicodeError:
        return False
    if not fields[0].isdigit() or fields[-1] not in (b"0", b"1"):
        return False
    if len(fields) == _FIELD_COUNT_WITHOUT_HASH:
        raise UserError(
            f"{location} is YFCC100M's 23-field metadata, which does not name the video files. "
            "Pass the 25-field form, which has each file's hash, or index the directory of videos."
        )
    return len(fields) == _FIELD_COUNT


def plan_partitions(metadata: Location, media_root: Location | None) -> list[Callable[[], Iterator[ListingBatch]]]:
    """Partition an uncompressed metadata file by byte range. A compressed file is a single partition."""
    if media_root is None:
        raise UserError(f"{metadata} is YFCC100M's metadata: set {format_option('media_root')} to the video directory.")
    root = next(
        (media_root / name for name in _VIDEO_DIRECTORIES if (media_root / name).is_directory()), media_root
    ).resolve_symlinks()
    if metadata.name.endswith((".bz2", ".gz", ".zst", ".lz4")):
        return [partial(_list_videos, metadata, root, 0, None)]
    return [
        partial(_list_videos, metadata, root, offset, offset + _PARTITION_BYTES)
        for offset in range(0, metadata.get_file_info().size, _PARTITION_BYTES)
    ]


def _iter_line_chunks(metadata: Location, start: int, stop: int | None) -> Iterator[bytes]:
    """Yield chunks of complete lines: those whose byte offset is in (`start`, `stop`], and line 1 if `start` is 0."""
    with metadata.open() if stop else _open_decompressed(metadata) as file:
        if start:
            file.seek(start)
        offset, remainder, is_in_first_line = start, b"", bool(start)
        while data := file.read(_READ_BYTES):
            data = remainder + data
            final_end = data.find(b"\n", max(stop - offset, 0)) + 1 if stop else 0
            end = final_end or data.rfind(b"\n") + 1
            yield data[data.find(b"\n") + 1 if is_in_first_line else 0 : end]
            if final_end:
                return
            offset, remainder, is_in_first_line = offset + end, data[end:], is_in_first_line and not end
        if remainder and not is_in_first_line:
            yield remainder + b"\n"


def _list_videos(metadata: Location, root: Location, start: int, stop: int | None) -> Iterator[ListingBatch]:
    for lines in _iter_line_chunks(metadata, start, stop):
        entries, ids = [], []
        for line_end in _VIDEO_LINE_END.finditer(lines):
            fields = (
                lines[lines.rfind(b"\n", 0, line_end.start()) + 1 : line_end.end()].decode(errors="replace").split("\t")
            )
            if len(fields) != _FIELD_COUNT or not re.fullmatch(r"[0-9a-f]{6,32}", name := fields[2]):
                raise UserError(f"{metadata}: the line that starts with {fields[0][:40]!r} is not YFCC100M's metadata.")
            location = root / f"{name[:3]}/{name[3:6]}/{name}.mp4"
            # The published dataset is immutable, so no request per video is sent to an object store.
            entries.append(
                stat_file(location)
                if location.is_local
                else FileEntry(location=location, size=_TYPICAL_VIDEO_BYTES, revision=f"0:{name}")
            )
            ids.append(fields[1])
        yield ListingBatch(videos=build_listing_table(entries, ids), non_media_count=lines.count(b"\n") - len(entries))
