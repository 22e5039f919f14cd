"""Read the duration declared in the container header, and detect truncated files."""

from typing import BinaryIO, NamedTuple

import av
from av.container import InputContainer

from medspark.audio.container import (
    MPEG_STREAM_FORMATS,
    get_format_name,
    get_video_stream,
    iter_readable_packets,
    open_container,
)

_ELEMENTARY_STREAM_FORMATS = {"mp3", "aac", "loas", "ac3", "eac3", "dts", "amr"}
_TOLERANCE_S = 0.3  # Codec delay and padding make an intact file's header differ from its audio by up to this.


class DeclaredDuration(NamedTuple):
    """The declared minimum duration and end timestamp, and whether they describe the audio track or the whole file."""

    min_duration_s: float
    end_s: float
    is_track_duration: bool


def read_declared_duration(
    container: InputContainer, stream: av.AudioStream, *, start_offset_s: float
) -> DeclaredDuration | None:
    """Return the duration that the header declares for `stream`, or None if FFmpeg only estimates it.

    `start_offset_s` is the amount by which FFmpeg reports the start of `stream` too early.
    """
    format_name, video_stream = get_format_name(container), get_video_stream(container)
    # The duration of an AVI audio track includes empty padding chunks, which are never played.
    reference_stream = video_stream if format_name == "avi" and video_stream is not None else stream
    if format_name in MPEG_STREAM_FORMATS:
        return None
    if reference_stream.duration and reference_stream.time_base:
        duration_s = float(reference_stream.duration * reference_stream.time_base)
    elif container.duration:
        duration_s = container.duration / av.time_base
    else:
        return None
    bit_rate = stream.codec_context.bit_rate
    if format_name in _ELEMENTARY_STREAM_FORMATS and not (
        bit_rate and (container.size or 0) * 8 / bit_rate < 0.97 * duration_s
    ):
        return None
    # In other formats with video, FFmpeg may report the file's duration as the track's.
    is_track_duration = bool(stream.duration) and (format_name in ("mov", "mxf") or video_stream is None)
    start_s = float((stream.start_time or 0) * (stream.time_base or 0)) + start_offset_s
    # A fragmented MP4 has no frame count. Like Matroska and others, it reports its last timestamp as its duration.
    if format_name != "mov" or not stream.frames:
        return DeclaredDuration(
            min_duration_s=duration_s - max(start_s, 0), end_s=duration_s, is_track_duration=is_track_duration
        )
    starts_late = is_track_duration and start_s > _TOLERANCE_S
    return DeclaredDuration(
        min_duration_s=duration_s,
        end_s=start_s + duration_s if starts_late else duration_s,
        is_track_duration=is_track_duration,
    )


def is_track_truncated(file: BinaryIO, declared: DeclaredDuration | None, end_timestamp_s: float) -> bool:
    """Return whether a track that ends at `end_timestamp_s` is truncated, rather than shorter than the video."""
    if declared is None or end_timestamp_s >= declared.end_s - _TOLERANCE_S:
        return False
    return declared.is_track_duration or _find_last_timestamp(file) < declared.end_s - 1 - _TOLERANCE_S


def _find_last_timestamp(file: BinaryIO) -> float:
    """Return the latest end timestamp of any stream, in seconds."""
    with open_container(file) as container:
        end_timestamps = (
            float((timestamp + (packet.duration or 0)) * packet.time_base)
            for packet in iter_readable_packets(container, range(len(container.streams)))
            if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None
        )
        return max(end_timestamps, default=0.0)
