"""Compute the moment index's features for an interval of a decoded file."""

from medspark.core.arrays import Array
from medspark.features.context.projection import Projection
from medspark.features.encoders.spec import EncoderSpec
from medspark.features.fingerprint import STEP_FRAMES, compute_fingerprint
from medspark.features.layout import SEGMENT_S, Features, slice_arrays_by_time
from medspark.features.moments.vectors import ClipFeatures, compute_moment_vectors


def compute_clip_features(
    features: Features,
    embeddings: Array | None,
    spec: EncoderSpec | None,
    interval: tuple[float, float],
    projection: Projection,
) -> ClipFeatures:
    """Return the moment vectors and fingerprints of a clip.

    Args:
        features: The features of the whole file.
        embeddings: Its (segment_count, width) embeddings, of `spec.storage_type`, or None without an encoder.
        interval: The clip's start and end, in seconds.
        projection: The projection of the moment index that is searched.
    """
    interval = interval[0] // SEGMENT_S * SEGMENT_S, interval[1]  # Align the first frame with a segment.
    video = slice_arrays_by_time({"segments": features.segments, "frames": features.frames}, *interval)
    if spec is not None and embeddings is not None:
        clip_embeddings = slice_arrays_by_time({"embeddings": embeddings}, *interval)["embeddings"]
        video["embeddings"] = spec.convert_for_detectors(clip_embeddings)
    fingerprints = [compute_fingerprint(video["frames"], frame_offset) for frame_offset in range(STEP_FRAMES)]
    return ClipFeatures(windows=compute_moment_vectors(video, projection), fingerprints=fingerprints)
