"""The label record, which is common to all label formats."""

import unicodedata
from dataclasses import dataclass
from math import inf
from typing import Literal, NamedTuple

from medspark.core.location import Location

Relation = Literal["is", "is not", "near"]
"""`is not` implies nothing about other events. A `near` miss is neither positive nor negative for its event."""

Binding = Literal["", "bound", "unmatched", "inactive"]
"""The result of looking a label up in a workspace's index.

It is empty before the lookup. An `unmatched` label was passed to this run and matches no indexed video. An `inactive`
label was stored earlier, and the audio that it describes is not in the index now.
"""


class VideoReference(NamedTuple):
    """A video as it was indexed when it was labelled. See `workspace.video_references`."""

    id: str
    uri: str
    revision: str = ""
    signature: str = ""
    """The audio signature. With neither a revision nor a signature, the reference is matched by name only."""


@dataclass(frozen=True)
class Label:
    """An annotation of a video, or of an interval of it. An empty `event` denotes background."""

    source_position: str
    """The label's origin, such as `labels.csv, line 3`, for error messages."""
    path: str
    id: str = ""
    event: str = ""
    split: Literal["", "train", "test"] = ""
    fold: str = ""
    group: str = ""
    start_s: float | None = None
    end_s: float | None = None
    base_directory: Location | None = None
    """The directory against which a relative `path` may be resolved."""
    relation: Relation = "is"
    is_verdict: bool = False
    source_index: int = 0
    """The index of the label's source in the list of sources. Later sources override earlier ones."""
    aliases: tuple[str, ...] = ()
    """Alternative names of the video's file, such as a public dataset's file name or a symlink's target."""
    is_youtube_segment: bool = False
    """The times refer to a full YouTube video, and the file may contain either that video or only this segment."""
    binding: Binding = ""
    reference: VideoReference | None = None
    """Set together with `binding`. It replaces `path` and `id` in matching."""
    review_key: str = ""
    """The review in the workspace's `reviews/` that this verdict was read from."""

    @property
    def span(self) -> tuple[float, float]:
        """The (start, end) interval in seconds. It is (0, inf) for a label without times."""
        return self.start_s or 0.0, inf if self.end_s is None else self.end_s


def normalise_name(text: str) -> str:
    """Return a comparison key that ignores letter case, repeated whitespace and Unicode composition."""
    return unicodedata.normalize("NFC", " ".join(text.split())).casefold()
