"""Files on a local disk or in an object store, named by URI.

pyarrow is imported on first use, which saves memory in a process that only decodes local files.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast
from urllib.parse import quote, unquote_to_bytes

from medspark.core.credentials import redact_errors
from medspark.core.errors import UserError

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.fs

    from medspark.core.object_stores import ObjectStore

PathLike = str | os.PathLike[str]

_SCHEMES = {"s3": "s3", "s3a": "s3", "s3n": "s3", "gs": "gs", "abfs": "abfs", "abfss": "abfs", "hdfs": "hdfs"}
_AZURE_AUTHORITY = r"([a-z0-9$-]+)@([a-z0-9]+)(\.(dfs|blob)\.core\.windows\.net)?"


@dataclass(frozen=True, order=True)
class Location:
    """A file or a directory. `path` is its name in `filesystem`: absolute or `bucket/key`, never percent-encoded."""

    scheme: str
    path: str
    host: str = ""
    """The Azure account or the HDFS name node."""

    @classmethod
    def parse(cls, name: PathLike, *, base: Location | None = None) -> Location:
        """Parse a path or a URI. A relative path is resolved against `base`, or else the working directory."""
        text = os.fspath(name)
        scheme, separator, remainder = text.partition("://")
        if not separator:
            if text.startswith("file:/"):  # Hadoop and Spark write local paths in this form.
                text = text.removeprefix("file:")
            if base is not None and not text.startswith(("/", "~/")):
                return base.with_path(os.path.normpath(f"{base.path.rstrip('/')}/{text}"))
            return Location("file", os.path.abspath(os.path.expanduser(text)))
        scheme = _SCHEMES.get(scheme.lower(), scheme.lower())
        if scheme == "file":
            return Location(
                scheme, os.path.normpath(os.fsdecode(unquote_to_bytes(remainder.removeprefix("localhost"))))
            )
        authority, slash, key = remainder.rstrip("/").partition("/")
        if scheme == "abfs" and (azure_match := re.fullmatch(_AZURE_AUTHORITY, authority)):
            return Location(scheme, f"{azure_match[1]}{slash}{key}", f"{azure_match[2]}.dfs.core.windows.net")
        if "@" in authority:
            hint = " Azure's is abfs://CONTAINER@ACCOUNT.dfs.core.windows.net/PATH." * (scheme == "abfs")
            raise UserError(f"A URI must not hold credentials: set them in environment variables.{hint}")
        return Location(scheme, f"/{key}", authority) if scheme == "hdfs" else Location(scheme, remainder.rstrip("/"))

    def with_path(self, path: str) -> Location:
        """Return the location of `path` in the same file system."""
        return Location(self.scheme, path, self.host)

    @property
    def is_local(self) -> bool:
        return self.scheme == "file"

    @property
    def uri(self) -> str:
        return Path(self.path).as_uri() if self.is_local else f"{self.scheme}://{self.authority}{self._key}"

    @property
    def url(self) -> str:
        """The URI with its path percent-encoded, as deltalake requires."""
        return f"{self.scheme}://{self.authority}{quote(self._key)}"

    @property
    def authority(self) -> str:
        """The URI's bucket, its `container@account` or its name node."""
        bucket = self.path.partition("/")[0]
        return f"{bucket}@{self.host}" if bucket and self.host else bucket or self.host

    @property
    def _key(self) -> str:
        return "".join(self.path.partition("/")[1:])

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Location:
        return self.with_path(self.path.rpartition("/")[0] or "/")

    @property
    def filesystem(self) -> pyarrow.fs.FileSystem:
        import pyarrow.fs

        return pyarrow.fs.LocalFileSystem() if self.is_local else self.store.filesystem

    @property
    def store(self) -> ObjectStore:
        from medspark.core.object_stores import open_store

        if self.scheme not in _SCHEMES:
            raise UserError(
                f"{self.scheme}:// is not supported: use a local path, or s3://, gs://, abfs:// or hdfs://."
            )
        return open_store(self.scheme, self.authority)

    @property
    def has_paginated_listing(self) -> bool:
        """Whether a large directory can be listed incrementally, without loading the whole listing."""
        return self.scheme in ("file", "s3")

    def __truediv__(self, name: str) -> Location:
        return self.with_path(f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return os.fsencode(self.path).decode(errors="replace") if self.is_local else self.uri

    def resolve_symlinks(self) -> Location:
        """Return the canonical location, with symbolic links resolved."""
        return Location("file", os.path.realpath(self.path)) if self.is_local else self

    @redact_errors()
    def get_file_info(self) -> pyarrow.fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def is_file(self) -> bool:
        return bool(self.get_file_info().is_file)

    def is_directory(self) -> bool:
        import pyarrow.fs

        return bool(self.get_file_info().type == pyarrow.fs.FileType.Directory)

    @redact_errors()
    def list_directory(self, *, recursive: bool = False) -> list[pyarrow.fs.FileInfo]:
        """Return the directory's entries, or all descendants if `recursive`. A missing directory is empty."""
        import pyarrow.fs

        # A one-level listing on GCS omits sub-directories without a marker object, and uploads create none.
        needs_grouping = self.scheme == "gs" and not recursive
        selector = pyarrow.fs.FileSelector(self.path, recursive=recursive or needs_grouping, allow_not_found=True)
        infos = list(self.filesystem.get_file_info(selector))
        return self._group_by_child(infos) if needs_grouping else infos

    def _group_by_child(self, descendants: list[pyarrow.fs.FileInfo]) -> list[pyarrow.fs.FileInfo]:
        """Reduce a recursive listing to the direct children."""
        import pyarrow.fs

        files, directory_names = [], set()
        for info in descendants:
            name, separator, _ = info.path.removeprefix(f"{self.path}/").partition("/")
            if info.is_file and not separator:
                files.append(info)
            elif name:
                directory_names.add(name)
        directory_paths = (f"{self.path}/{name}" for name in sorted(directory_names))
        return files + [pyarrow.fs.FileInfo(path, pyarrow.fs.FileType.Directory) for path in directory_paths]

    @redact_errors()
    def open(self) -> BinaryIO:
        """Return a seekable binary stream for reading the file."""
        if self.is_local:
            return open(self.path, "rb")  # pyarrow rejects names that are not valid UTF-8.
        from medspark.core.object_reader import ObjectReader

        return cast(BinaryIO, ObjectReader(self.filesystem.open_input_file(self.path)))

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    @redact_errors()
    def open_writer(self) -> pa.NativeFile:
        """Open the file for writing, and create its parent directory if it is missing."""
        if self.is_local:
            os.makedirs(self.parent.path, exist_ok=True)
        return self.filesystem.open_output_stream(self.path, compression=None)

    @contextmanager
    def open_atomic_writer(self) -> Iterator[pa.NativeFile]:
        """Yield a stream whose bytes replace the file atomically. After an error, the file is unchanged."""
        temporary_file = self.parent / f".{uuid.uuid4().hex}.tmp"
        try:
            with redact_errors():
                with temporary_file.open_writer() as file:
                    yield file
                temporary_file.flush_to_disk()
                if self.scheme == "abfs":  # Azure can rename only in an account that has a hierarchical namespace
                    self.filesystem.copy_file(temporary_file.path, self.path)
                    temporary_file.delete_recursively()
                else:
                    self.filesystem.move(temporary_file.path, self.path)
        except BaseException:
            with suppress(OSError):
                temporary_file.delete_recursively()
            raise

    @redact_errors()
    def write(self, data: bytes) -> None:
        """Replace the file atomically with `data`: a reader sees either the old or the new content."""
        # In these stores an object becomes visible only when it is complete, so no temporary file is needed.
        with self.open_writer() if self.scheme in ("s3", "gs") else self.open_atomic_writer() as file:
            file.write(data)

    def flush_to_disk(self) -> None:
        """Call fsync on a local file, so that it is durable before anything refers to it."""
        if self.is_local:
            with self.open() as file:
                os.fsync(file.fileno())

    def read_json(self) -> Any:
        """Return the parsed JSON document, or None if the file does not exist."""
        return json.loads(self.read()) if self.is_file() else None

    def write_json(self, document: Any) -> None:
        self.write(json.dumps(document, indent=2, allow_nan=False).encode() + b"\n")

    @redact_errors()
    def delete_recursively(self) -> None:
        """Delete the file, or the directory and its contents. A missing path is not an error."""
        if self.is_file():
            self.filesystem.delete_file(self.path)
        elif self.is_local:
            shutil.rmtree(self.path, ignore_errors=True)
        elif self.scheme == "gs":
            # On GCS, `delete_dir` fails for a missing directory, and for one without a marker object.
            self.filesystem.delete_dir_contents(self.path, missing_dir_ok=True)
            if self.is_directory():
                self.filesystem.delete_dir(self.path)
        else:
            with suppress(FileNotFoundError):
                self.filesystem.delete_dir(self.path)
