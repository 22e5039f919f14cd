"""The state that all routes share: one workspace, and the services that read and write it."""

from flask import current_app

from medspark.config import Options, load_settings
from medspark.core.location import PathLike
from medspark.web.reviews import ReviewService
from medspark.web.search_service import SearchService
from medspark.web.training_job import TrainingJob
from medspark.web.video_catalog import VideoCatalog
from medspark.workspace.models import load_model_by_role
from medspark.workspace.workspace import Workspace


class AppState:
    def __init__(self, workspace: PathLike, options: Options) -> None:
        settings = load_settings(options)
        self.options = options
        self.workspace = Workspace.open(workspace, settings.features)
        self.catalog = VideoCatalog(self.workspace, settings.index)
        self.reviews = ReviewService(self.workspace)
        self.search_service = SearchService(workspace=self.workspace, reviews=self.reviews, options=options)
        self.training_job = TrainingJob()

    @property
    def events(self) -> list[str]:
        """The event names of the served model."""
        model = load_model_by_role(self.workspace, "served")
        return model.events if model else []


def get_app_state() -> AppState:
    return current_app.extensions["medspark"]
