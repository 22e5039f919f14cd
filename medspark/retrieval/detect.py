"""`detect`: score files without indexing them, using the same functions as `index` and `score`. It starts no JVM."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Unpack

import pyarrow as pa

from medspark.config import Options, Settings, load_settings
from medspark.core.errors import UserError
from medspark.core.location import PathLike
from medspark.core.option_names import format_option
from medspark.decoding.client import decoder_process
from medspark.decoding.files import FilePaths, decode_files
from medspark.features.moments.classes import encode_classes
from medspark.indexing.encoder_setup import load_encoder_reference
from medspark.retrieval.candidate_scan import extract_hits
from medspark.retrieval.rankers import SoundRanker
from medspark.retrieval.sounds import find_class_encoder, find_classes, require_class_head
from medspark.scoring.file_scorer import FileScorer
from medspark.scoring.hit_filter import HitFilter, HitStream
from medspark.scoring.model_file import load_model
from medspark.workspace import models
from medspark.workspace.embeddings import decode_embeddings
from medspark.workspace.workspace import Workspace

log = logging.getLogger(__name__)


def detect(
    files: FilePaths,
    workspace: PathLike | None = None,
    *,
    event: str | None = None,
    sound: str | Sequence[str] | None = None,
    occurrences: bool = False,
    detected: bool = False,
    min_score: float | None = None,
    model: PathLike | None = None,
    **options: Unpack[Options],
) -> pa.Table:
    """Score `files`, and return one row per file and event, in descending order of score.

    Args:
        files: The files to decode and score.
        workspace: The workspace whose current model is used. It is not modified.
        event: Return only this trained event.
        sound: Score these YAMNet classes instead. The workspace then needs no trained model.
        occurrences: Return one row per occurrence.
        detected: Keep only the rows whose score reaches the threshold.
        min_score: Keep only the rows with at least this score.
        model: The id of an earlier model or, without `workspace`, a file that `save_model` wrote.
    """
    settings = load_settings(options)
    with closing(decoder_process):
        if sound:
            if workspace is None or event is not None or model is not None or options.get("detectors"):
                raise UserError(
                    f"{format_option('sound')} requires {format_option('workspace')}, and cannot be combined with "
                    f"{format_option('event')}, {format_option('model')} or {format_option('detectors')}."
                )
            hit_filter = HitFilter(occurrences=occurrences, min_score=min_score, detected=detected)
            hits = _detect_sounds(files, Workspace.open(workspace, settings.features), sound, occurrences, settings)
            return hit_filter.select_hits(HitStream(hits))
        if workspace is None and model is None:
            raise UserError(
                f"Specify {format_option('workspace')}, or a saved model with {format_option('model', 'FILE')}."
            )
        scorer = (
            _load_workspace_scorer(workspace, model, settings)
            if workspace is not None
            else load_model(model or "", **options)
        )
        return scorer.detect(
            files,
            event=event,
            occurrences=occurrences,
            detected=detected,
            min_score=min_score,
            detectors=options.get("detectors"),
        )


def _detect_sounds(
    files: FilePaths, workspace: Workspace, sounds: str | Sequence[str], occurrences: bool, settings: Settings
) -> Iterator[pa.Table]:
    """Decode `files`, and yield one table of hits per file and class."""
    encoder = find_class_encoder(workspace)
    class_head = require_class_head(workspace, encoder)
    assert encoder is not None
    classes = find_classes(sounds, class_head.read_class_names())
    for file in decode_files(files, workspace.features, load_encoder_reference(workspace, encoder), settings.index):
        assert file.extracted.embeddings is not None
        class_scores = encode_classes(class_head, decode_embeddings(encoder, file.extracted.embeddings))
        row = {"id": file.id, "uri": file.uri, "duration_s": file.duration_s, "class_timelines": class_scores.timelines}
        for class_index, name in classes.items():
            yield from extract_hits(
                [row], SoundRanker(classes={class_index: name}, model=encoder), occurrences=occurrences
            )


def _load_workspace_scorer(workspace_path: PathLike, model_id: PathLike | None, settings: Settings) -> FileScorer:
    workspace = Workspace.open(workspace_path, settings.features)
    if model_id is not None:
        if os.path.isfile(model_id):
            raise UserError(f"The saved model {model_id} needs no workspace: omit {format_option('workspace')}.")
        return FileScorer.from_workspace(workspace, models.load_model(workspace, os.fspath(model_id)), settings.index)
    current_model, served_model = models.load_current_model(workspace), models.load_model_by_role(workspace, "served")
    if served_model and served_model.id != current_model.id:
        log.warning("Using the new model %s. `search` uses it only after `medspark score` has run.", current_model.id)
    return FileScorer.from_workspace(workspace, current_model, settings.index)
