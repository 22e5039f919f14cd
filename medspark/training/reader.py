"""Read video features on the executors, from one snapshot of the index."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from medspark.core.errors import UserError
from medspark.detectors.protocol import Corpus
from medspark.detectors.windows import subsample_long_video
from medspark.indexing.embeddings import EmbeddingResult
from medspark.inputs.labels.matching import Row
from medspark.spark.cluster import Cluster
from medspark.workspace.embeddings import EmbeddingReader
from medspark.workspace.index_table import STATUSES_WITH_FEATURES, VideoFeatures, read_videos
from medspark.workspace.table import DataFile, Snapshot, Table


@dataclass(frozen=True, kw_only=True)
class FeatureReader:
    """Builds lazy blocks of videos, one per index file. Nothing is read until a block is used."""

    cluster: Cluster
    index: Table
    snapshot: Snapshot
    embedded: EmbeddingResult | None

    def get_encoder(self, columns: Sequence[str]) -> str | None:
        """Return the name of the encoder if `columns` includes embeddings, and otherwise None."""
        return self.embedded.encoder if self.embedded and "embeddings" in columns else None

    def get_unreadable_ids(self, columns: Sequence[str]) -> frozenset[str]:
        """Return the ids of the videos that have audio but lack one of `columns`."""
        return self.embedded.failed_ids if self.embedded and "embeddings" in columns else frozenset()

    def load_videos(self, columns: Sequence[str], rows: Iterable[Row]) -> Corpus:
        """Return the videos of the index `rows` that have audio, reading only the files that contain them."""
        file_names_by_id = {row["id"]: row["__filename"].rpartition("/")[2] for row in rows}
        file_names = set(file_names_by_id.values())
        files = [file for file in self.snapshot.files if file.name in file_names]
        return self._build_blocks(files, columns, pc.field("id").isin(pa.array(file_names_by_id, pa.string())))

    def load_corpus(
        self,
        columns: Sequence[str],
        *,
        excluded_ids: Sequence[str],
        included_ids: Sequence[str] | None,
        max_music_ratio: float,
    ) -> Corpus:
        """Return all videos that have audio and meet the conditions, with long videos subsampled.

        Args:
            excluded_ids: The ids of the videos to skip.
            included_ids: The ids of the only videos to read, or None for all.
            max_music_ratio: Videos with a higher music ratio are skipped.
        """
        row_filter = ~pc.field("id").isin(pa.array(excluded_ids, pa.string())) & (
            pc.field("music_ratio") <= max_music_ratio
        )
        if included_ids is not None:
            row_filter &= pc.field("id").isin(included_ids)
        if not self.index.to_dataset(self.snapshot).head(1, columns=["id"], filter=row_filter).num_rows:
            raise UserError("No video with audio remains for pretraining outside the test split.")
        return self._build_blocks(self.snapshot.files, columns, row_filter).map(
            lambda videos: map(subsample_long_video, videos)
        )

    def _build_blocks(self, files: Sequence[DataFile], columns: Sequence[str], row_filter: pc.Expression) -> Corpus:
        embeddings = self.embedded.embeddings if self.embedded and "embeddings" in columns else None
        return self.cluster.create_dataset(
            files, partial(_read_matching_videos, self.index, columns, row_filter, embeddings)
        )


def _read_matching_videos(
    index: Table, columns: Sequence[str], row_filter: pc.Expression, embeddings: EmbeddingReader | None, file: DataFile
) -> Iterator[VideoFeatures]:
    rows = index.read_columns(file, ["id", "status", "music_ratio"])
    selected_ids = rows.filter(row_filter & pc.field("status").isin(STATUSES_WITH_FEATURES))["id"].combine_chunks()
    row_mask = pc.is_in(rows["id"].combine_chunks(), selected_ids)
    return read_videos(index, file, columns, row_mask, embeddings.read_embeddings if embeddings else None)
