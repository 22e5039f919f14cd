"""Search the moment index in two stages: a linear scan for candidate videos, then hit extraction for those only."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import batched, chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from medspark.core.arrays import Array
from medspark.retrieval.moment_index import MomentIndex, Row, map_files_in_threads
from medspark.retrieval.rankers import Ranker, compute_log_odds
from medspark.scoring.hit_filter import HitFilter
from medspark.scoring.hits import HIT_SCHEMA, select_top_k
from medspark.workspace.table import DataFile

_CANDIDATE_SCHEMA = pa.schema({"id": pa.string(), "sort_score": pa.float64(), "file": pa.string()})
_SORT_KEYS = [("sort_score", "descending"), ("id", "ascending")]
_VIDEO_BATCH_SIZE = 200


def select_candidate_videos(
    moments: MomentIndex, ranker: Ranker, top: int, hit_filter: HitFilter
) -> tuple[list[str], list[DataFile]]:
    """Return the ids of the `top` videos, best first, and the files that hold them.

    Videos in `hit_filter.excluded_spans` are omitted. With `hit_filter.uncertain`, the best videos are those whose
    highest score passes the filter and is nearest the ranker's threshold.
    """
    excluded_ids = pa.array(hit_filter.excluded_spans, pa.string())
    scan_file = partial(_select_file_candidates, moments, ranker, top, excluded_ids, hit_filter)
    file_candidates = map_files_in_threads(moments.table, moments.files, scan_file)
    candidates = select_top_k(chain([_CANDIDATE_SCHEMA.empty_table()], file_candidates), top, _SORT_KEYS)
    file_names = set(candidates["file"].to_pylist())
    return candidates["id"].to_pylist(), [file for file in moments.files if file.name in file_names]


def _select_file_candidates(
    moments: MomentIndex, ranker: Ranker, top: int, excluded_ids: pa.Array, hit_filter: HitFilter, file: DataFile
) -> pa.Table:
    """Return the `top` videos of `file`, as a table with `_CANDIDATE_SCHEMA`."""
    ids: list[pa.Array] = []
    raw_scores: list[Array] = []
    for rows in moments.table.read(file, ["id", ranker.scan_column]):
        ids += rows["id"].chunks
        raw_scores += map(ranker.compute_max_scores, rows[ranker.scan_column].chunks)
    sort_scores = np.concatenate(raw_scores)
    if hit_filter.uncertain and ranker.threshold is not None:
        distances = np.abs(sort_scores - compute_log_odds(ranker.threshold))
        scores = ranker.convert_raw_scores(sort_scores)
        is_match = hit_filter.match_scores(pa.array(scores), pa.array(scores >= ranker.threshold))
        sort_scores = np.where(np.asarray(is_match), -distances, -np.inf)
    videos = pa.table(
        [pa.chunked_array(ids), sort_scores, pa.repeat(file.name, len(sort_scores))], schema=_CANDIDATE_SCHEMA
    )
    if len(excluded_ids):
        videos = videos.filter(pc.invert(pc.is_in(videos["id"], excluded_ids)))
    return select_top_k([videos], top, _SORT_KEYS)


def extract_hits(rows: Iterable[Row], ranker: Ranker, *, occurrences: bool) -> Iterator[pa.Table]:
    """Yield the hits of `rows`, as one table with `HIT_SCHEMA` per batch of videos.

    Args:
        rows: Rows with `id`, `uri`, `duration_s` and `ranker.spans_columns`.
        ranker: Computes the spans and the scores.
        occurrences: Yield one hit per occurrence instead of one per video.
    """
    video_spans = ((row["id"], row["uri"], ranker.find_spans(row, occurrences=occurrences)) for row in rows)
    for videos in batched(video_spans, _VIDEO_BATCH_SIZE, strict=False):
        hits = [{"id": video_id, "uri": uri, **span._asdict()} for video_id, uri, spans in videos for span in spans]
        scores = ranker.convert_raw_scores(np.array([hit["raw_score"] for hit in hits]))
        for hit, score in zip(hits, scores.tolist(), strict=True):
            hit.update(score=score, detected=ranker.threshold and score >= ranker.threshold, model=ranker.model)
        yield pa.Table.from_pylist(hits, HIT_SCHEMA)
