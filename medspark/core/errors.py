"""The package's exceptions."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from medspark.core.results import IndexResult, PartialPipelineResult


class MedsparkError(Exception):
    """The base class of expected failures, which have a one-line message."""


class UserError(MedsparkError):
    """Invalid input or settings. The message states what to change."""


class NoSoundError(UserError):
    """None of the files to score has an audio stream that can be decoded."""


class DamagedFileError(MedsparkError):
    """A stored file is missing, malformed or fails its checksum. The message starts with the file's path."""


class TooManyFailuresError(MedsparkError):
    """Too many videos failed to index. The successful ones are committed, and `summary` is the run's result."""

    def __init__(self, message: str, summary: IndexResult | PartialPipelineResult) -> None:
        super().__init__(message)
        self.summary = summary
