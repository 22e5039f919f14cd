"""Check that a video's file still contains the audio that was scored."""

from collections.abc import Iterator, Mapping
from functools import partial

import pyarrow as pa

from medspark.core.location import Location
from medspark.decoding.client import decode_in_worker
from medspark.features.segment_comparison import have_equal_band_levels
from medspark.inputs.settings import IndexSettings
from medspark.inputs.sources.directory_listing import stat_file
from medspark.workspace.index_table import build_has_features_mask, read_videos, split_revisions
from medspark.workspace.table import DataFile
from medspark.workspace.workspace import Workspace

_CHANGED_REASON = "it has changed since it was scored; run `medspark index --redecode` and `medspark score`"


def find_changed_videos(
    workspace: Workspace, videos: Mapping[str, tuple[Location, str]], index_settings: IndexSettings
) -> dict[str, str]:
    """Return the reason why each changed file cannot be used, by id. `videos` maps ids to (file, scored revision).

    A file whose size or modification time differs from its revision may only have been copied, or have the revision
    that a manifest assigned. It is decoded, and its features are compared with those in the index.
    """
    file_revisions, _ = split_revisions(pa.chunked_array([[revision for _, revision in videos.values()]], pa.string()))
    reasons = {
        video_id: _CHANGED_REASON
        for (video_id, (location, _)), file_revision in zip(videos.items(), file_revisions.to_pylist(), strict=True)
        if stat_file(location).revision != file_revision
    }
    compare_features = partial(_compare_features, workspace, {video_id: videos[video_id] for video_id in reasons})
    for file in workspace.index.load_snapshot().files if reasons else ():
        reasons.update(compare_features(file, index_settings))
    return {video_id: reason for video_id, reason in reasons.items() if reason}


def _compare_features(
    workspace: Workspace, videos: Mapping[str, tuple[Location, str]], file: DataFile, index_settings: IndexSettings
) -> Iterator[tuple[str, str]]:
    """Yield (id, reason) for each of `videos` whose scored revision is in `file`. Unchanged audio gives ""."""
    index = workspace.index
    mask = index.build_id_mask(file, list(videos))
    if not mask.true_count:
        return
    rows = index.read_columns(file, ["id", "revision", "status"])
    feature_rows = rows.filter(mask).filter(build_has_features_mask(rows.filter(mask))).to_pylist()
    scored_ids = [row["id"] for row in feature_rows if row["revision"] == videos[row["id"]][1]]
    for video in read_videos(index, file, ["segments"], index.build_id_mask(file, scored_ids)):
        decode_result = decode_in_worker(videos[video.id][0], workspace.features, index_settings)
        is_unchanged = decode_result.result is not None and have_equal_band_levels(
            video.arrays["segments"], decode_result.result.segments
        )
        yield (
            video.id,
            "" if is_unchanged else (decode_result.status == "failed" and decode_result.reason) or _CHANGED_REASON,
        )
