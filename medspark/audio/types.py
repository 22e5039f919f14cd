"""The result and request types of audio decoding."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class DecodeResult[T]:
    """The status of decoding one file. `result` is None unless `status` is `ok` or `partial`.

    `is_transient` marks a failure that a retry may resolve.
    """

    status: str
    reason: str | None = None
    duration_s: float | None = None
    result: T | None = None
    is_transient: bool = False


class ExcerptRange(NamedTuple):
    """An interval of a recording, in seconds from its start."""

    start_s: float
    end_s: float
    duration_s: float
    """The duration of the whole recording, as stored in the index."""


class Preview(NamedTuple):
    """The audio and the spectrogram of an excerpt."""

    wav: bytes
    png: bytes
