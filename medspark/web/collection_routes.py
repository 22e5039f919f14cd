"""Routes for the collection: the page, the workspace overview, sound and video lists, and audio previews."""

import shlex
from typing import Any

from flask import Blueprint, Response, render_template, request

from medspark.audio.types import Preview
from medspark.core.results import IndexTotals
from medspark.retrieval.sounds import list_sound_names, sounds
from medspark.web.app_state import get_app_state
from medspark.web.query import VideoSpan
from medspark.web.review_routes import MIN_POSITIVE_VERDICTS, UPLOAD_LIMIT_MB
from medspark.web.reviews import ReviewSummary
from medspark.web.video_catalog import VideoJson
from medspark.workspace.index_table import STATUSES_WITH_FEATURES
from medspark.workspace.models import load_model_by_role
from medspark.workspace.statistics import compute_index_totals

routes = Blueprint("collection", __name__)

_MAX_LISTED_VIDEOS = 8


class WorkspaceOverview(IndexTotals):
    has_sound: bool
    quoted_path: str
    """The workspace's path, quoted for a shell."""
    events: list[str]
    needs_scoring: bool
    sounds: list[str]
    reviews: list[ReviewSummary]
    upload_limit_mb: int
    fewest_examples: int


@routes.get("/")
def render_page() -> str:
    return render_template("page.html", upload_limit_mb=UPLOAD_LIMIT_MB)


@routes.get("/api/workspace")
def get_overview() -> WorkspaceOverview:
    workspace, reviews = get_app_state().workspace, get_app_state().reviews
    current_model, served_model = (load_model_by_role(workspace, role) for role in ("current", "served"))
    totals = compute_index_totals(workspace, workspace.index.load_snapshot())
    return {
        **totals,
        "has_sound": any(totals["statuses"][status] for status in STATUSES_WITH_FEATURES),
        "quoted_path": shlex.quote(str(workspace.root)),
        "events": get_app_state().events,
        "needs_scoring": current_model != served_model,
        "sounds": list_sound_names(str(workspace.root)),
        "reviews": reviews.list_summaries(),
        "upload_limit_mb": UPLOAD_LIMIT_MB,
        "fewest_examples": MIN_POSITIVE_VERDICTS,
    }


@routes.get("/api/sounds")
def list_sounds() -> list[dict[str, Any]]:
    return sounds(str(get_app_state().workspace.root)).to_pylist()


@routes.get("/api/videos")
def list_videos() -> list[VideoJson]:
    videos = get_app_state().catalog.find_videos_by_name(request.args.get("name", ""), _MAX_LISTED_VIDEOS)
    return [video.to_json() for video in videos]


@routes.get("/api/sound.wav")
def get_audio() -> Response:
    return Response(_render_requested_preview().wav, mimetype="audio/wav")


@routes.get("/api/spectrogram.png")
def get_spectrogram() -> Response:
    return Response(_render_requested_preview().png, mimetype="image/png")


def _render_requested_preview() -> Preview:
    return get_app_state().catalog.render_preview(VideoSpan.model_validate(request.args.to_dict()))
