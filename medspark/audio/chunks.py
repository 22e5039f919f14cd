"""Find the audio data in chunked containers: WAV, RF64, W64, AIFF and CAF."""

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from medspark.audio.container import get_file_size

MAX_CHUNK_COUNT = 256
"""Limits the reads that a corrupt header can cause."""

_HEAD_BYTES = 8192
_MAX_METADATA_BYTES = 4 << 20  # Trailing metadata is searched for this far from the end of the file.
_MAX_PADDING_BYTES = 64 << 20  # A longer remainder is decoded without a check that it is nonzero.
_MIN_AUDIO_BYTES = 64  # A shorter remainder is alignment padding.
_ID3V1_BYTES = 128
_TAG_SIGNATURES = (b"ID3\x02\x00", b"ID3\x03\x00", b"ID3\x04\x00", b"APETAGEX")
_METADATA_IDS = (
    *(b"LIST", b"id3 ", b"ID3 ", b"bext", b"iXML", b"axml", b"_PMX", b"cue ", b"smpl", b"inst", b"acid", b"cart"),
    *(b"JUNK", b"PAD ", b"PEAK", b"DISP", b"levl", b"SMV0"),
    *(b"NAME", b"AUTH", b"ANNO", b"(c) ", b"COMT", b"MARK", b"INST", b"APPL", b"COMM"),  # AIFF
    *(b"info", b"free", b"pakt", b"mark", b"peak", b"uuid", b"ovvw"),  # CAF
    *(b"list", b"junk", b"\x56\x62\xf7\xab", b"\xbc\x94\x5f\x92"),  # The first bytes of W64's GUIDs.
)


class ChunkFormat(NamedTuple):
    """The chunk layout of one container format. Offsets and sizes are in bytes."""

    first_offset: int
    size_format: str
    """The `struct` format of a chunk's size field, which follows its id."""
    alignment: int
    id_size: int = 4
    size_includes_header: bool = False
    data_id: bytes = b"data"
    data_prefix_size: int = 0
    """The size of the fields that precede the samples in the data chunk."""

    @property
    def header_size(self) -> int:
        return self.id_size + struct.calcsize(self.size_format)


CHUNK_FORMATS = {
    b"RIFF": ChunkFormat(first_offset=12, size_format="<I", alignment=2),
    b"RIFX": ChunkFormat(first_offset=12, size_format=">I", alignment=2),
    b"RF64": ChunkFormat(first_offset=12, size_format="<I", alignment=2),
    b"BW64": ChunkFormat(first_offset=12, size_format="<I", alignment=2),
    b"riff": ChunkFormat(first_offset=40, size_format="<Q", alignment=8, id_size=16, size_includes_header=True),
    b"FORM": ChunkFormat(first_offset=12, size_format=">I", alignment=2, data_id=b"SSND", data_prefix_size=8),
    b"caff": ChunkFormat(first_offset=8, size_format=">Q", alignment=1, data_prefix_size=4),
}
"""The chunk layouts, keyed by the first four bytes of the file."""


class Chunk(NamedTuple):
    """A chunk's first four id bytes, and the offsets at which its payload starts and is declared to end."""

    id: bytes
    start: int
    end: int


class HeaderReader:
    """Read byte ranges of a file. The first 8 KiB are cached, so a typical header costs one storage request."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size = file, get_file_size(file)
        file.seek(0)
        self.head = file.read(_HEAD_BYTES)

    def read_range(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset`, or fewer at the end of the file."""
        end = min(offset + size, self.size)
        if end <= max(len(self.head), offset):
            return self.head[offset:end]
        self._file.seek(offset)
        return self._file.read(end - offset)


def iter_chunks(reader: HeaderReader, layout: ChunkFormat, offset: int) -> Iterator[Chunk]:
    """Yield consecutive chunks from `offset`, without validating their ids or sizes."""
    for _ in range(MAX_CHUNK_COUNT):
        header = reader.read_range(offset, layout.header_size)
        if len(header) < layout.header_size:
            return
        (size,) = struct.unpack_from(layout.size_format, header, layout.id_size)
        start = offset + layout.header_size
        end = (offset if layout.size_includes_header else start) + size
        yield Chunk(id=header[:4], start=start, end=end)
        offset = max(start, end + -size % layout.alignment)


def find_audio_end(reader: HeaderReader, layout: ChunkFormat, declared_end: int) -> int:
    """Return the offset at which the audio data ends. It is `declared_end` if only metadata or padding follows that."""
    if reader.size - declared_end < _MIN_AUDIO_BYTES:
        return declared_end
    for offset in _list_next_offsets(layout, declared_end):
        if reader.read_range(offset, 4) in (*_METADATA_IDS, *CHUNK_FORMATS, layout.data_id):
            return declared_end
        if _is_padding(reader, skip_metadata(reader, layout, offset)):
            return declared_end
    wrapped_end = reader.size - (reader.size - declared_end) % 2**32
    if any(_is_metadata_suffix(reader, layout, offset) for offset in _list_next_offsets(layout, wrapped_end)):
        return wrapped_end
    candidates = _find_metadata_ids(reader, max(declared_end, reader.size - _MAX_METADATA_BYTES))
    return next((offset for offset in candidates if _is_metadata_suffix(reader, layout, offset)), reader.size)


def skip_metadata(reader: HeaderReader, layout: ChunkFormat, offset: int) -> int:
    """Return the offset after the well-formed chunks and appended ID3 or APE tags that start at `offset`."""
    for chunk in iter_chunks(reader, layout, offset):
        is_id_valid = layout.id_size > 4 or all(0x20 <= byte < 0x7F for byte in chunk.id)
        if chunk.id in CHUNK_FORMATS or not is_id_valid or not chunk.start <= chunk.end <= reader.size:
            break
        offset = chunk.end + (chunk.start - chunk.end) % layout.alignment
    signature = reader.read_range(offset, 8)
    is_id3v1 = signature.startswith(b"TAG") and reader.size - offset == _ID3V1_BYTES
    return reader.size if is_id3v1 or signature.startswith(_TAG_SIGNATURES) else offset


def _list_next_offsets(layout: ChunkFormat, end: int) -> list[int]:
    """Return where the chunk after one that ends at `end` may start. Some writers omit the alignment padding."""
    return sorted({end, end + -end % layout.alignment})


def _is_metadata_suffix(reader: HeaderReader, layout: ChunkFormat, offset: int) -> bool:
    return reader.size - skip_metadata(reader, layout, offset) < layout.header_size


def _is_padding(reader: HeaderReader, offset: int) -> bool:
    """Return whether the file has no audio from `offset` on: only a few bytes, or preallocated zeros."""
    if reader.size - offset < _MIN_AUDIO_BYTES:
        return True
    blocks = (reader.read_range(start, 1 << 20) for start in range(offset, reader.size, 1 << 20))
    return reader.size - offset <= _MAX_PADDING_BYTES and all(block.count(0) == len(block) for block in blocks)


def _find_metadata_ids(reader: HeaderReader, start: int) -> list[int]:
    """Return the offsets from `start` on at which a metadata chunk or a tag may begin, in ascending order."""
    content = reader.read_range(start, reader.size - start)
    offsets = [max(start, reader.size - _ID3V1_BYTES)]
    for signature in (*_METADATA_IDS, *_TAG_SIGNATURES):
        index = content.find(signature)
        while index >= 0 and len(offsets) < MAX_CHUNK_COUNT:
            offsets.append(start + index)
            index = content.find(signature, index + 1)
    return sorted(offsets)
