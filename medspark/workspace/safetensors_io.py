"""Store arrays as safetensors, with a JSON value (`note`) and a checksum in the header. Nothing is pickled."""

import json
import logging
import zlib
from typing import Any

import numpy as np
import safetensors.numpy

from medspark.core.arrays import Arrays
from medspark.core.errors import DamagedFileError
from medspark.core.location import Location

log = logging.getLogger(__name__)

_PARSE_ERRORS = (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError)


def compute_checksum(arrays: Arrays, note: Any = None) -> str:
    """Return the CRC-32 of the note and of each array's name, dtype, shape and data, as 8 hex digits."""
    names = sorted(arrays)
    layout = [(name, arrays[name].dtype.str, arrays[name].shape) for name in names]
    checksum = zlib.crc32(json.dumps([note, layout]).encode())
    for name in names:
        checksum = zlib.crc32(np.ascontiguousarray(arrays[name]).data, checksum)
    return f"{checksum:08x}"


def encode_state(arrays: Arrays, note: Any = None) -> bytes:
    """Return the safetensors content for `arrays` and the JSON-serialisable `note`."""
    contiguous_arrays = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    return safetensors.numpy.save(
        contiguous_arrays, {"note": json.dumps(note), "crc32": compute_checksum(contiguous_arrays, note)}
    )


def save_state(location: Location, arrays: Arrays, note: Any = None) -> None:
    location.write(encode_state(arrays, note))


def load_state(location: Location) -> tuple[Arrays, Any]:
    """Return the arrays and the note. Raises `DamagedFileError` if the file is malformed or fails its checksum."""
    return decode_state(location.read(), str(location))


def load_intact_state(location: Location) -> tuple[Arrays, Any] | None:
    """Return the arrays and the note, or None if the file is missing or corrupt and must be recomputed."""
    try:
        return load_state(location) if location.is_file() else None
    except DamagedFileError as error:
        log.warning("%s It is not reused.", error)
        return None


def decode_state(data: bytes, file_name: str = "A safetensors file") -> tuple[Arrays, Any]:
    """Return the arrays and the note. Files of earlier releases have no checksum, and are only parsed."""
    try:
        arrays, metadata = safetensors.numpy.load(data), _parse_metadata(data)
        note = json.loads(metadata.pop("note"))
    except _PARSE_ERRORS as error:
        raise DamagedFileError(f"{file_name} is damaged: it cannot be parsed ({error}).") from None
    if metadata and metadata.get("crc32") != compute_checksum(arrays, note):
        raise DamagedFileError(f"{file_name} is damaged: its content does not match its checksum.")
    return arrays, note


def read_stored_checksum(location: Location) -> str | None:
    """Return the checksum in the file's header without verifying it, or None if there is no readable checksum."""
    try:
        return _parse_metadata(location.read())["crc32"] if location.is_file() else None
    except _PARSE_ERRORS:
        return None


def _parse_metadata(data: bytes) -> dict[str, str]:
    return dict(json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"])
