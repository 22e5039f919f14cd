"""The request models of a search on the page."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from medspark.core.formatting import format_timestamp
from medspark.core.location import Location
from medspark.retrieval.clips import Clip

Seconds = Annotated[float, Field(ge=0, le=1e7)]

# The aliases are the keys in `searches.json`, and are hashed into the name of each review's file.
_STORED_CONFIG = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


class VideoSpan(BaseModel):
    """A time span of an indexed video, in seconds."""

    model_config = _STORED_CONFIG

    id: Annotated[str, Field(alias="id")]
    start_s: Annotated[Seconds, Field(alias="start_s")]
    end_s: Annotated[Seconds, Field(alias="end_s")]

    @model_validator(mode="after")
    def _validate_order(self) -> VideoSpan:
        if self.end_s <= self.start_s:
            raise ValueError("the end must come after the start")
        return self


class SearchRequest(BaseModel):
    """A query by a trained event, a sound name, an uploaded clip, or a span of an indexed video."""

    model_config = _STORED_CONFIG

    kind: Annotated[Literal["event", "sound", "clip", "moment"], Field(alias="kind")]
    title: Annotated[str, Field(alias="title")]
    """The event name, sound name or file name to display."""
    clip: Annotated[str | None, Field(alias="clip")] = None
    """The name of the uploaded file in the clips directory."""
    moment: Annotated[VideoSpan | None, Field(alias="moment")] = None

    @property
    def default_name(self) -> str:
        stem = self.title.rpartition(".")[0] or self.title
        if self.moment:
            return f"{stem} at {format_timestamp(self.moment.start_s)}"
        return stem if self.clip else self.title

    def to_search_keywords(self, clips_directory: Location, name: str) -> dict[str, Any]:
        """Return the query as keywords of `search`. `name` is the event name of its verdicts."""
        if self.moment:
            moment = self.moment
            like = Clip(source=moment.id, start_s=moment.start_s, end_s=moment.end_s, is_indexed=True)
            return {"like": [like], "name": name}
        if self.clip:
            return {"like": [Clip(source=str(clips_directory / self.clip))], "name": name}
        return {"event": self.title} if self.kind == "event" else {"sound": [self.title], "name": name}

    def to_cli_arguments(self, clips_directory: Location, name: str) -> list[str]:
        """Return the query as arguments of `medspark search`. `name` is the event name of its verdicts."""
        if self.moment:
            moment = self.moment
            return ["--like", moment.id, "--start", str(moment.start_s), "--end", str(moment.end_s), "--name", name]
        if self.clip:
            return ["--like", str(clips_directory / self.clip), "--name", name]
        return ["--event", self.title] if self.kind == "event" else ["--sound", self.title, "--name", name]
