"""A pyarrow file system whose errors contain no credentials, for a store that is authenticated by its URLs.

pyarrow's Parquet and dataset readers call the file system directly, so redaction in `Location` does not reach them.
"""

import atexit
import io
import threading
import time
from collections.abc import Buffer, Callable
from typing import Any

import pyarrow as pa
import pyarrow.fs

from medspark.core.credentials import redact_errors
from medspark.core.object_reader import ObjectReader

_EXIT_POLL_S = 0.05

_is_exiting = threading.Event()
_calling_threads: set[int] = set()


def _call_store[T](function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    _calling_threads.add(threading.get_ident())
    try:
        if _is_exiting.is_set():
            raise OSError("The request was cancelled because the interpreter is exiting")
        with redact_errors():
            return function(*arguments, **keywords)
    finally:
        _calling_threads.discard(threading.get_ident())


@atexit.register
def _wait_for_calls() -> None:
    """End Arrow's read-ahead. A thread that waits for the GIL during finalization hangs, and Arrow joins it at exit."""
    _is_exiting.set()
    idle_poll_count = 0
    while idle_poll_count < 2:  # After its last call, a thread needs the GIL again to release its buffers.
        time.sleep(_EXIT_POLL_S)
        idle_poll_count = 0 if _calling_threads else idle_poll_count + 1


class _InputStream(ObjectReader):
    def read(self, size: int | None = -1) -> bytes:
        return _call_store(super().read, size)


class _OutputStream(io.RawIOBase):
    def __init__(self, file: pa.NativeFile) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def write(self, content: Buffer) -> int:
        return _call_store(self._file.write, content)

    def tell(self) -> int:
        return self._file.tell()

    def close(self) -> None:
        super().close()
        _call_store(self._file.close)


def _make_delegate(name: str) -> Callable[..., Any]:
    return lambda handler, *arguments, **keywords: _call_store(
        getattr(handler.filesystem, name), *arguments, **keywords
    )


class _RedactingHandler(pyarrow.fs.FileSystemHandler):  # type: ignore[misc]
    def __init__(self, filesystem: pyarrow.fs.FileSystem) -> None:
        self.filesystem = filesystem

    get_file_info = get_file_info_selector = _make_delegate("get_file_info")
    normalize_path = _make_delegate("normalize_path")
    delete_dir = _make_delegate("delete_dir")
    delete_dir_contents = _make_delegate("delete_dir_contents")
    delete_file = _make_delegate("delete_file")
    move = _make_delegate("move")
    copy_file = _make_delegate("copy_file")

    def get_type_name(self) -> str:
        return self.filesystem.type_name

    def create_dir(self, path: str, recursive: bool) -> None:
        _call_store(self.filesystem.create_dir, path, recursive=recursive)

    def delete_root_dir_contents(self) -> None:
        raise OSError("Deleting every container of an account is not supported")

    def open_input_file(self, path: str) -> pa.NativeFile:
        # Parquet readers request exact ranges, and `Location.open` adds its own read-ahead.
        return pa.PythonFile(_InputStream(_call_store(self.filesystem.open_input_file, path), read_ahead_bytes=0), "r")

    open_input_stream = open_input_file

    def open_output_stream(self, path: str, metadata: Any) -> pa.NativeFile:
        file = _call_store(self.filesystem.open_output_stream, path, compression=None, metadata=metadata)
        return pa.PythonFile(_OutputStream(file), "w")

    def open_append_stream(self, path: str, metadata: Any) -> pa.NativeFile:
        raise OSError(f"Appending to {path} is not supported")


def wrap_filesystem(filesystem: pyarrow.fs.FileSystem) -> pyarrow.fs.FileSystem:
    """Return a file system that delegates to `filesystem`, and redacts the errors of its methods and streams."""
    return pyarrow.fs.PyFileSystem(_RedactingHandler(filesystem))
