"""Routes for one search: opening it, listing its hits, saving verdicts, and training on them."""

import io
from typing import Annotated, Any, Literal, TypedDict

from flask import Blueprint, Response, g, request, send_file
from pydantic import BaseModel, Field, RootModel

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.core.measures import EventForecast
from medspark.inputs.labels.label import normalise_name
from medspark.retrieval.sounds import list_sound_names
from medspark.scoring.hits import as_csv_bytes
from medspark.web.app_state import get_app_state
from medspark.web.query import SearchRequest, VideoSpan
from medspark.web.search_service import HitListOptions
from medspark.web.training_job import TrainingState, build_training_commands, format_spark_submit_command
from medspark.workspace.models import load_model_by_role
from medspark.workspace.reviews import Review, get_clip_name, select_reviews

routes = Blueprint("reviews", __name__, url_prefix="/api")

UPLOAD_LIMIT_MB = 100
MIN_POSITIVE_VERDICTS = 3
"""The number of yes verdicts that a new event requires: one per calibration fold."""

JsonObject = dict[str, Any]


class ReviewKeyResponse(TypedDict):
    key: str


class _NameBody(BaseModel):
    name: str = Field(max_length=255)


class _SearchBody(_NameBody):
    kind: Literal["event", "sound"]


class _VerdictBody(BaseModel):
    span: VideoSpan
    verdict: Literal["yes", "no"] | None


class _SpanListBody(RootModel[Annotated[list[VideoSpan], Field(min_length=1, max_length=100)]]):
    pass


@routes.post("/searches")
def search_by_name() -> ReviewKeyResponse:
    body = _SearchBody.model_validate(request.json)
    names = get_app_state().events if body.kind == "event" else list_sound_names(str(get_app_state().workspace.root))
    title = next((name for name in names if normalise_name(name) == normalise_name(body.name)), body.name)
    return _open_review(SearchRequest(kind=body.kind, title=title))


@routes.post("/moments")
def search_by_moment() -> ReviewKeyResponse:
    moment = VideoSpan.model_validate(request.json)
    video = get_app_state().catalog.get_video_for_span(moment)
    return _open_review(SearchRequest(kind="moment", title=Location.parse(video.uri).name, moment=moment))


@routes.post("/clips")
def search_by_clip() -> ReviewKeyResponse:
    """Store the request body as a clip, and open a search by it. A new clip is deleted if the query is invalid."""
    title, content = _NameBody.model_validate(request.args.to_dict()).name, request.get_data()
    file = get_app_state().reviews.store.clips_directory / get_clip_name(content)
    if is_new := not file.is_file():
        file.write(content)
    try:
        return _open_review(SearchRequest(kind="clip", title=title, clip=file.name))
    except UserError as error:
        if is_new:
            file.delete_recursively()
        raise UserError(str(error).replace(str(file), title)) from None


def _open_review(query: SearchRequest) -> ReviewKeyResponse:
    """Return the key of the query's review. The query is validated first, so an invalid one stores nothing."""
    get_app_state().search_service.validate_query(query)
    return {"key": get_app_state().reviews.open_review(query, get_app_state().events).key}


@routes.get("/reviews/<key>")
def describe_review(key: str) -> JsonObject:
    review = get_app_state().reviews.load_review(key)
    query = get_app_state().reviews.resolve_query(review)
    moment = query and query.moment
    return {
        "key": key,
        "name": review.name,
        "kind": query.kind if query else "moment",
        "title": query.title if query else review.name,
        "moment": next(iter(_add_video_fields([moment.model_dump()] if moment else [])), None),
        "is_trained": _is_trained(review),
        "expected": _get_forecast(review),
        "verdicts": _add_video_fields(
            get_app_state().reviews.get_verdict_table(review.name).drop_columns(["uri", "event"]).to_pylist()
        ),
        "cluster_commands": list(map(format_spark_submit_command, _build_review_commands(review))),
    }


@routes.put("/reviews/<key>/name")
def rename_review(key: str) -> JsonObject:
    if get_app_state().training_job.is_training(name := get_app_state().reviews.load_review(key).name):
        raise UserError(f"“{name}” is being trained, so its search cannot be renamed.")
    get_app_state().reviews.rename_review(key, _NameBody.model_validate(request.json).name)
    return describe_review(key)


@routes.put("/reviews/<key>/verdict")
def save_verdict(key: str) -> JsonObject:
    body = _VerdictBody.model_validate(request.json)
    span = body.span
    if body.verdict:
        get_app_state().catalog.get_video_for_span(span)  # Raises if the video has no audio at that time.
    get_app_state().reviews.store.save_verdict(key, span.id, (span.start_s, span.end_s), body.verdict)
    return {}


@routes.get("/reviews/<key>/hits")
def list_hits(key: str) -> JsonObject:
    (query, name), list_options = _get_search(key), HitListOptions.model_validate(request.args.to_dict())
    search_service = get_app_state().search_service
    rows = search_service.search_hits(query, name, list_options).select(["id", "score", "start_s", "end_s", "detected"])
    command = search_service.format_command(query, name, list_options)
    return {"hits": _add_video_fields(rows.to_pylist()), "command": command, "notes": g.get("notes", [])}


@routes.post("/reviews/<key>/timelines")
def compute_timelines(key: str) -> list[list[list[float]]]:
    query, name = _get_search(key)
    spans = _SpanListBody.model_validate(request.json).root
    return get_app_state().search_service.compute_timeline_points(query, name, spans)


@routes.get("/reviews/<key>/hits.csv")
def download_hits(key: str) -> Response:
    (query, name), list_options = _get_search(key), HitListOptions.model_validate(request.args.to_dict())
    hits = get_app_state().search_service.search_hits(query, name, list_options)
    return _send_csv(as_csv_bytes(hits), f"{key}-hits.csv")


@routes.get("/reviews/<key>/verdicts.csv")
def download_verdicts(key: str) -> Response:
    name = get_app_state().reviews.load_review(key).name
    return _send_csv(as_csv_bytes(get_app_state().reviews.get_verdict_table(name)), f"{key}-verdicts.csv")


@routes.post("/reviews/<key>/training")
def start_training(key: str) -> TrainingState:
    review = get_app_state().reviews.load_review(key)
    verdicts = get_app_state().reviews.get_verdict_table(review.name)["verdict"].to_pylist()
    if not verdicts or (verdicts.count("yes") < MIN_POSITIVE_VERDICTS and not _is_trained(review)):
        raise UserError(f"Judge some hits first. A new event needs a yes to at least {MIN_POSITIVE_VERDICTS}.")
    get_app_state().training_job.start(review.name, _build_review_commands(review))
    return get_app_state().training_job.get_state()


@routes.route("/training", methods=["GET", "DELETE"])
def handle_training_request() -> TrainingState:
    """Return the state of the training job. DELETE stops the job first."""
    if request.method == "DELETE":
        get_app_state().training_job.stop()
    return get_app_state().training_job.get_state()


def _get_search(key: str) -> tuple[SearchRequest, str]:
    """Return the review's query and event name."""
    review = get_app_state().reviews.load_review(key)
    if query := get_app_state().reviews.resolve_query(review):
        return query, review.name
    raise UserError(
        f"The query of “{review.name}” is no longer available, and it has no yes verdict to search by instead. "
        "Start another search, and give it this event name."
    )


def _build_review_commands(review: Review) -> list[list[str]]:
    """Return the commands that train on all reviews of the same event, and then score."""
    store = get_app_state().reviews.store
    reviews = select_reviews(store.load_reviews(), review.name)
    files = [str(store.get_file(other.key)) for other in reviews if any(row.answer for row in other.file.verdicts)]
    return build_training_commands(get_app_state().workspace, files, get_app_state().options)


def _get_forecast(review: Review) -> EventForecast | None:
    """Return the served model's expected precision and recall for the event, as `train` and `status` report them."""
    model = load_model_by_role(get_app_state().workspace, "served")
    forecasts = model.forecasts_by_event if model else {}
    return next((row for event, row in forecasts.items() if normalise_name(event) == normalise_name(review.name)), None)


def _is_trained(review: Review) -> bool:
    return normalise_name(review.name) in map(normalise_name, get_app_state().events)


def _add_video_fields(rows: list[JsonObject]) -> list[JsonObject]:
    """Return `rows` with each video's `path` and `duration_s`, omitting videos that are no longer indexed."""
    videos = get_app_state().catalog.get_videos(row["id"] for row in rows) if rows else {}
    return [{**row, **videos[row["id"]].to_json()} for row in rows if row["id"] in videos]


def _send_csv(content: bytes, name: str) -> Response:
    return send_file(io.BytesIO(content), mimetype="text/csv", as_attachment=True, download_name=name)
