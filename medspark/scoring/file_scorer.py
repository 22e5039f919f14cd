"""Score media files with a model, without a workspace or a JVM."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from medspark.config import Options
from medspark.decoding.files import DecodedFile, FilePaths, decode_files
from medspark.features.encoders import EncoderReference
from medspark.features.settings import FeatureSettings
from medspark.indexing.encoder_setup import load_encoder_reference
from medspark.inputs.settings import IndexSettings
from medspark.scoring.fused_model import FusedModel, Prediction
from medspark.scoring.hit_filter import HitFilter, HitStream
from medspark.scoring.hits import HIT_SCHEMA
from medspark.scoring.model_assembly import (
    assemble_fused_model,
    build_occurrence_columns,
    build_score_columns,
    read_fits,
)
from medspark.scoring.model_selection import create_result_reader, get_event_indices
from medspark.scoring.result_reader import ResultReader
from medspark.workspace.embeddings import decode_embeddings
from medspark.workspace.index_table import VideoFeatures
from medspark.workspace.integrity import verify_fits
from medspark.workspace.models import ModelRecord
from medspark.workspace.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class FileScorer:
    """A model together with the fits, the encoder and the settings that scoring a file requires."""

    model: ModelRecord
    fits: Mapping[str, bytes]
    """Each detector's learned state, as the content of a safetensors file."""
    features: FeatureSettings
    encoder: EncoderReference | None
    index_settings: IndexSettings

    @classmethod
    def from_workspace(cls, workspace: Workspace, model: ModelRecord, index_settings: IndexSettings) -> FileScorer:
        verify_fits(workspace, model)
        encoder = load_encoder_reference(workspace, model.encoder) if model.encoder else None
        fits = read_fits(workspace, model)
        return cls(model=model, fits=fits, features=workspace.features, encoder=encoder, index_settings=index_settings)

    @cached_property
    def fused_model(self) -> FusedModel:
        return assemble_fused_model(self.model, self.fits)

    def detect(
        self,
        files: FilePaths,
        *,
        event: str | None = None,
        occurrences: bool = False,
        detected: bool = False,
        min_score: float | None = None,
        detectors: Sequence[str] | None = None,
    ) -> pa.Table:
        """Return one row per file and event, or per occurrence, by descending score. See `medspark.detect`."""
        hit_filter = HitFilter(occurrences=occurrences, min_score=min_score, detected=detected)
        reader = create_result_reader(self.model, Options(detectors=detectors), hit_filter)
        event_indices = get_event_indices(self.model, event)
        return self.compute_hits(
            decode_files(files, self.features, self.encoder, self.index_settings), reader, event_indices
        )

    def compute_hits(
        self, files: Iterable[DecodedFile], reader: ResultReader, event_indices: Sequence[int]
    ) -> pa.Table:
        """Score `files`, and return the hits of those events that pass `reader`'s filter."""
        predictions = {(file.id, file.uri): self.predict(file)._replace(timeline=np.empty(0)) for file in files}
        if not predictions:
            return HIT_SCHEMA.empty_table()
        ids, uris = zip(*predictions, strict=True)
        columns = (build_occurrence_columns if reader.hit_filter.occurrences else build_score_columns)(
            list(predictions.values())
        )
        rows = pa.table({"id": ids, "uri": uris, **columns})
        return reader.hit_filter.select_hits(HitStream(reader.extract_hits(rows, index) for index in event_indices))

    def predict(self, file: DecodedFile) -> Prediction:
        features, embeddings, _ = file.extracted
        arrays = {"segments": features.segments, "frames": features.frames}
        if self.model.encoder and embeddings is not None:
            arrays["embeddings"] = decode_embeddings(self.model.encoder, embeddings)
        return self.fused_model(VideoFeatures(id=file.id, arrays=arrays), file.duration_s)
