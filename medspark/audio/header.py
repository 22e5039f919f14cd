"""Compare the sizes in a container header with the file's size, and correct a data size that is too small.

A recorder that loses power leaves the size of its last header update, or 0, and 32-bit sizes wrap at 4 GiB. FFmpeg
stops at the declared size, so it is given a view of the file with corrected size fields. The file is never modified.
"""

import io
import struct
from typing import BinaryIO, NamedTuple, cast

from medspark.audio.chunks import (
    CHUNK_FORMATS,
    MAX_CHUNK_COUNT,
    Chunk,
    ChunkFormat,
    HeaderReader,
    find_audio_end,
    iter_chunks,
    skip_metadata,
)

_SIZE_TOLERANCE_BYTES = 64
# A writer that cannot seek leaves a size near the largest that the field holds, signed or not.
_PLACEHOLDER_32, _PLACEHOLDER_64 = 0x7F000000, 2**62
_MAX_UINT32 = 2**32 - 1
_ASF_HEADER = bytes.fromhex("3026b2758e66cf11a6d900aa0062ce6c")
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_RF64_SIGNATURES = (b"RF64", b"BW64")
_RF64_DATA_SIZE_OFFSET = 28


class _FileSizeFields(NamedTuple):
    """The header fields whose sum is the file's size, apart from `excluded_bytes`."""

    offset: int
    format: str
    excluded_bytes: int


_FILE_SIZE_FIELDS = {
    b"RIFF": _FileSizeFields(4, "<I", 8),  # WAV and AVI
    b"RIFX": _FileSizeFields(4, ">I", 8),
    b"FORM": _FileSizeFields(4, ">I", 8),  # AIFF
    b".snd": _FileSizeFields(4, ">II", 0),  # AU
    b"RF64": _FileSizeFields(20, "<Q", 8),
    b"BW64": _FileSizeFields(20, "<Q", 8),
    b"riff": _FileSizeFields(16, "<Q", 0),  # W64
    b"DSD ": _FileSizeFields(12, "<Q", 0),  # DSF
}


class CheckedFile(NamedTuple):
    file: BinaryIO
    """The file to decode: the original, or a view of it with corrected size fields."""
    is_truncated: bool = False
    """Whether the file is smaller than its header declares. The duration that FFmpeg reports does not reveal this."""
    unreachable_bytes: int = 0
    """Audio data that no header can describe: an AIFF beyond 4 GiB, or a second file appended to the first."""


def check_header(file: BinaryIO) -> CheckedFile:
    """Compare the declared sizes with the content of `file`. A format that declares no size is returned unchanged."""
    reader = HeaderReader(file)
    layout = None if reader.head[8:11] == b"AVI" else CHUNK_FORMATS.get(reader.head[:4])
    data = _find_data_chunk(reader, layout) if layout else None
    checked = CheckedFile(file, is_truncated=reader.size < _read_declared_size(reader, data) - _SIZE_TOLERANCE_BYTES)
    if layout is None or data is None or data.end >= reader.size:
        return checked
    audio_start = data.start + layout.data_prefix_size
    declared_end = max(data.end, audio_start)
    audio_end = find_audio_end(reader, layout, declared_end)
    if audio_end > declared_end or declared_end == audio_start:
        return _correct_sizes(checked, reader, layout, data._replace(end=audio_end))
    next_offset = skip_metadata(reader, layout, declared_end + -declared_end % layout.alignment)
    is_concatenated = reader.read_range(next_offset, 4) in CHUNK_FORMATS
    return checked._replace(unreachable_bytes=reader.size - next_offset if is_concatenated else 0)


def _find_data_chunk(reader: HeaderReader, layout: ChunkFormat) -> Chunk | None:
    chunks = iter_chunks(reader, layout, layout.first_offset)
    data = next((chunk for chunk in chunks if chunk.id == layout.data_id), None)
    if data is None or not reader.head.startswith(_RF64_SIGNATURES):
        return data
    return data._replace(end=data.start + int.from_bytes(reader.read_range(_RF64_DATA_SIZE_OFFSET, 8), "little"))


def _read_declared_size(reader: HeaderReader, data: Chunk | None) -> int:
    """Return the file size that the header declares, or 0 if it declares none."""
    header = reader.head.ljust(32, b"\0")
    if header.startswith(b"caff"):  # CAF declares only the sizes of its chunks.
        return data.end if data and data.end < _PLACEHOLDER_64 else 0
    if header.startswith(_ASF_HEADER):
        return _read_asf_size(reader)
    if (fields := _FILE_SIZE_FIELDS.get(header[:4])) is None:
        return 0
    size: int = sum(struct.unpack_from(fields.format, header, fields.offset)) + fields.excluded_bytes
    return size if size < (_PLACEHOLDER_64 if "Q" in fields.format else _PLACEHOLDER_32) else 0


def _read_asf_size(reader: HeaderReader) -> int:
    """Return the size in an ASF file's properties. FFmpeg reports no duration when that is not the actual size."""
    offset, fields = 30, struct.Struct("<16sQ16xQ40xI")
    for _ in range(MAX_CHUNK_COUNT):
        if len(content := reader.read_range(offset, fields.size)) < fields.size:
            break
        guid, object_size, file_size, flags = fields.unpack(content)
        if guid == _ASF_FILE_PROPERTIES:
            is_broadcast = flags & 1
            return 0 if is_broadcast else int(file_size)
        offset += object_size
    return 0


def _correct_sizes(checked: CheckedFile, reader: HeaderReader, layout: ChunkFormat, data: Chunk) -> CheckedFile:
    """Return `checked` with a view of its file whose header declares `data` as the data chunk."""
    signature, view_size = reader.head[:4], reader.size
    size_offset, size_format = data.start - struct.calcsize(layout.size_format), layout.size_format
    data_size = data.end - data.start + (layout.header_size if layout.size_includes_header else 0)
    if signature in _RF64_SIGNATURES:
        size_offset, size_format = _RF64_DATA_SIZE_OFFSET, "<Q"
    elif signature in (b"RIFF", b"RIFX") and not 0 < data_size < _MAX_UINT32:
        data_size, view_size = 0, data.end  # For a size of 0, FFmpeg reads a WAV to the end of the view.
    elif signature == b"FORM" and data.end > _MAX_UINT32:
        view_size = _MAX_UINT32 - 1
        data_size = view_size - data.start
        checked = checked._replace(unreachable_bytes=data.end - view_size)
    patches = {size_offset: _pack_size(size_format, data_size)}
    if fields := _FILE_SIZE_FIELDS.get(signature):
        patches[fields.offset] = _pack_size(fields.format, view_size - fields.excluded_bytes)
    return checked._replace(file=cast(BinaryIO, _PatchedFile(checked.file, view_size, patches)))


def _pack_size(size_format: str, size: int) -> bytes:
    """Encode `size`, saturating at the largest value of the field."""
    return struct.pack(size_format, min(size, 256 ** struct.calcsize(size_format) - 1))


class _PatchedFile:
    """A read-only view of the first `size` bytes of `file`, in which `patches` replace the bytes at their offsets."""

    def __init__(self, file: BinaryIO, size: int, patches: dict[int, bytes]) -> None:
        self._file, self._size, self._patches = file, size, patches
        self._position = 0
        self.name = getattr(file, "name", None)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int) -> bytes:
        start = self._position
        if start >= self._size:
            return b""
        self._file.seek(start)
        content = self._file.read(min(size, self._size - start))
        self._position += len(content)
        for offset, patch in self._patches.items():
            patch_start, patch_end = max(offset, start), min(offset + len(patch), self._position)
            if patch_start < patch_end:
                content = (
                    content[: patch_start - start]
                    + patch[patch_start - offset : patch_end - offset]
                    + content[patch_end - start :]
                )
        return content
