"""A seekable, buffered stream over an object in a remote store."""

import errno
import io
import os

import pyarrow as pa

from medspark.core.credentials import redact_errors

_READ_AHEAD_BYTES = 1 << 20


class ObjectReader(io.BufferedIOBase):
    """Read `file` with range requests of at least `read_ahead_bytes`. Errors are redacted.

    The position is local, so seeking costs no request. On GCS, pyarrow starts a download for each seek, and a seek
    to the end fails with HTTP 416. `io.BufferedReader` does not suffice: its `read1`, which `io.TextIOWrapper` calls
    for each 8 KB, bypasses an empty buffer.
    """

    def __init__(self, file: pa.NativeFile, *, read_ahead_bytes: int = _READ_AHEAD_BYTES) -> None:
        self._file, self._read_ahead_bytes = file, read_ahead_bytes
        if file.closed:  # On GCS this check starts a download, and reports its failure only by being true.
            raise OSError("The store refused the download, or did not respond")
        self._size: int = file.size()
        self._position = self._buffer_offset = 0
        self._buffer, self._is_first_read = b"", True

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError(errno.EINVAL, f"Cannot seek to the negative position {position}")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        remaining_bytes = max(self._size - self._position, 0)
        size = remaining_bytes if size is None or size < 0 else min(size, remaining_bytes)
        start = self._position - self._buffer_offset
        content = self._buffer[start : start + size] if start >= 0 else b""
        if missing_bytes := size - len(content):
            self._fill_buffer(self._position + len(content), missing_bytes)
            content += self._buffer[:missing_bytes]
        self._position += size
        return content

    def read1(self, size: int = -1) -> bytes:
        return self.read(size)

    @redact_errors()
    def _fill_buffer(self, offset: int, min_bytes: int) -> None:
        byte_count = min(max(min_bytes, self._read_ahead_bytes), self._size - offset)
        # A first read from the start uses the download that is already open on GCS.
        is_sequential, self._is_first_read = self._is_first_read and offset == 0, False
        content = self._file.read(byte_count) if is_sequential else self._file.read_at(byte_count, offset)
        if len(content) < byte_count:  # A short result would otherwise be treated as the end of the object.
            raise OSError(f"The store returned {len(content)} of {byte_count} bytes at offset {offset}")
        self._buffer, self._buffer_offset = content, offset

    def close(self) -> None:
        self._file.close()
        self._buffer = b""
        super().close()
