"""Seek within a long recording, if its timestamps are consistent with its decoded duration."""

from contextlib import suppress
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
from medspark.audio.timestamp_alignment import TIMESTAMPED_FORMATS
from medspark.audio.video_timestamps import find_start_timestamp

_MIN_SEEK_S = 20  # Decoding a shorter prefix is as fast as seeking.
_PREROLL_S = 0.5  # A decoder's output is correct only after several packets.
_SEEK_MARGIN_S = 2  # In some formats, a seek ends slightly after the requested time.
_DURATION_TOLERANCE_S = 0.25


class SeekRequest(NamedTuple):
    """A request for the audio from `target_s` on. `duration_s` is the recording's duration when fully decoded."""

    target_s: float
    duration_s: float


def seek_container(file: BinaryIO, container: InputContainer, stream: av.AudioStream, request: SeekRequest) -> float:
    """Seek to before `request.target_s`. Return the time in seconds to decode from, or 0 if no seek was made."""
    if request.target_s < _MIN_SEEK_S or not _is_end_timestamp_consistent(
        file, container, stream.index, request.duration_s
    ):
        return 0.0
    _seek_before(container, stream, find_start_timestamp(file, container) + request.target_s)
    return request.target_s - _PREROLL_S


def _is_end_timestamp_consistent(
    file: BinaryIO, container: InputContainer, stream_index: int, duration_s: float
) -> bool:
    """Return whether the last timestamp matches `duration_s`. A timestamp reset or persistent offset breaks that."""
    if get_format_name(container) not in TIMESTAMPED_FORMATS:
        return True  # FFmpeg derives the timestamps of these formats from the sample count.
    expected_end_s, end_s = find_start_timestamp(file, container) + duration_s, None
    with open_container(file) as reopened:
        if stream_index >= len(reopened.streams):
            return False
        _seek_before(reopened, reopened.streams[stream_index], expected_end_s)
        for packet in iter_readable_packets(reopened, [stream_index]):
            if packet.pts is not None:
                end_s = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                if end_s > expected_end_s + _DURATION_TOLERANCE_S:
                    break
    return end_s is not None and abs(end_s - expected_end_s) <= _DURATION_TOLERANCE_S


def _seek_before(container: InputContainer, audio_stream: av.stream.Stream, timestamp_s: float) -> None:
    """Seek to before `timestamp_s`. An unseekable file keeps its position, and the caller skips its packets."""
    # Other formats index only the video.
    has_audio_index = get_format_name(container) in ("mov", *MPEG_STREAM_FORMATS)
    seek_stream = audio_stream if has_audio_index else get_video_stream(container) or audio_stream
    with suppress(av.FFmpegError):
        container.seek(int((timestamp_s - _SEEK_MARGIN_S) / float(seek_stream.time_base or 1)), stream=seek_stream)
