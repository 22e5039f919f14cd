"""Decode files as `index` does, for commands that do not write to a workspace."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from medspark.core.errors import NoSoundError, UserError
from medspark.core.location import Location, PathLike
from medspark.core.progress import track_progress
from medspark.decoding.client import decode_and_embed_in_worker
from medspark.decoding.types import ExtractedFeatures
from medspark.features.encoders import EncoderReference
from medspark.features.settings import FeatureSettings
from medspark.inputs.settings import IndexSettings
from medspark.inputs.sources.directory_listing import NOT_MEDIA
from medspark.inputs.sources.source import open_source
from medspark.spark.devices import get_task_gpu_index

log = logging.getLogger(__name__)

FilePaths = PathLike | Sequence[PathLike]


class DecodedFile(NamedTuple):
    id: str
    uri: str
    duration_s: float
    extracted: ExtractedFeatures


def decode_files(
    files: FilePaths, feature_settings: FeatureSettings, encoder: EncoderReference | None, index_settings: IndexSettings
) -> Iterator[DecodedFile]:
    """Decode `files`, including the media files in any directories, and yield their features and embeddings.

    A file without usable audio is skipped with a warning.

    Raises:
        NoSoundError: No file has usable audio. The message is the reason of the last file.
    """
    if files is None:
        raise UserError("The file path is None: pass the path of at least one video or audio file.")
    paths = [files] if isinstance(files, str | os.PathLike) else files
    non_media_paths = [path for path in paths if re.search(NOT_MEDIA, os.fspath(path))]
    sources = [open_source(path) for path in paths if path not in non_media_paths]
    batches = (batch for source in sources for partition in source.partitions for batch in partition())
    videos_by_target: dict[tuple[str, str], tuple[str, str]] = {}
    for row in (row for batch in batches for row in batch.videos.to_pylist()):
        key = (row["target_uri"] or row["id"], row["target_uri"] or row["uri"])
        videos_by_target.setdefault(key, (row["id"], row["uri"]))
    videos = list(videos_by_target.values())
    reasons = [f"{path} has no scores: its file name is not that of a media file." for path in non_media_paths]
    with track_progress("Detecting", len(videos), "files") as report_progress:
        for done_count, (video_id, uri) in enumerate(videos, start=1):
            outcome = decode_file(video_id, Location.parse(uri), feature_settings, encoder, index_settings)
            if isinstance(outcome, str):
                reasons.append(f"{Location.parse(uri)} has no scores: {outcome}.")
            else:
                yield outcome
            report_progress(done_count)
    has_decoded_any = len(reasons) < len(videos) + len(non_media_paths)
    for reason in reasons if has_decoded_any else reasons[:-1]:
        log.warning("%s", reason)
    if not has_decoded_any:
        raise NoSoundError(reasons[-1] if reasons else "No files to score: pass at least one video or audio file.")


def decode_file(
    video_id: str,
    location: Location,
    feature_settings: FeatureSettings,
    encoder: EncoderReference | None,
    index_settings: IndexSettings,
) -> DecodedFile | str:
    """Return the file's features and any embeddings, or the reason why it has none."""
    decode_result = decode_and_embed_in_worker(
        location, feature_settings, encoder, get_task_gpu_index(), index_settings
    )
    if decode_result.result is None or decode_result.duration_s is None:
        return decode_result.reason or "it is silent"
    if encoder and decode_result.result.embeddings is None:
        return decode_result.result.encoder_failure or "it could not be embedded"
    if decode_result.reason:
        log.warning("%s was only partly decoded, and is scored on that part: %s.", location, decode_result.reason)
    return DecodedFile(
        id=video_id, uri=location.uri, duration_s=decode_result.duration_s, extracted=decode_result.result
    )
