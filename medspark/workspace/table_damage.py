"""Distinguish corruption of a table's files from a storage outage, which must not trigger a rebuild."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq

from medspark.core.location import Location

# pyarrow raises OSError for a malformed Parquet file as well as for a failed request.
_PARQUET_ERROR = re.compile(r"(?i)thrift|decompress|checksum|page header|end of stream")


def is_corruption_error(error: OSError | pa.ArrowException, file: Location) -> bool:
    """Return whether an error from reading the Parquet `file` means that it is missing or malformed."""
    if not isinstance(error, OSError):
        return not isinstance(error, MemoryError)
    if isinstance(error, FileNotFoundError):
        return True
    return error.errno is None and (file.is_local or bool(_PARQUET_ERROR.search(str(error))))


def find_log_corruption(log_directory: Location) -> str | None:
    """Return a message that names the first missing or malformed file of a Delta log, or None if it is intact."""
    names = sorted(info.base_name for info in log_directory.list_directory())
    commit_versions = {int(name[:20]) for name in names if re.fullmatch(r"\d{20}\.json", name)}
    checkpoint_versions = {int(name[:20]) for name in names if re.fullmatch(r"\d{20}\.checkpoint\.parquet", name)}
    last_checkpoint = max(checkpoint_versions, default=-1)
    required_names = [
        f"{version:020}.json" for version in range(last_checkpoint + 1, max(commit_versions, default=0) + 1)
    ]
    if checkpoint_versions or "_last_checkpoint" in names:
        required_names.insert(
            0, f"{last_checkpoint:020}.checkpoint.parquet" if checkpoint_versions else "_last_checkpoint"
        )
    for name in required_names:
        if name not in names:
            return f"{log_directory / name} is missing."
        if not _is_valid_log_file(name, (log_directory / name).read()):
            return f"{log_directory / name} is damaged."
    return (
        f"{log_directory} has lost its checkpoint." if "_last_checkpoint" in names and not checkpoint_versions else None
    )


def _is_valid_log_file(name: str, content: bytes) -> bool:
    try:
        if name.endswith(".parquet"):
            return bool(pq.read_table(pa.BufferReader(content)).num_rows)
        return bool([json.loads(line) for line in content.splitlines()])
    except ValueError, OSError:
        return False
