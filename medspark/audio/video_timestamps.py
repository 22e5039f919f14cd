"""Derive a file's timeline from the timestamps of its video packets, without decoding them."""

from functools import cached_property
from itertools import islice
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer
from numpy.lib.stride_tricks import sliding_window_view

from medspark.audio.container import (
    MPEG_STREAM_FORMATS,
    get_format_name,
    get_video_stream,
    iter_readable_packets,
    measure_ogg_start_offset,
    open_container,
)
from medspark.core.arrays import Array

TOLERANCE_S = 0.1
"""The maximum uncorrected offset between audio and its timestamps. Codec delay causes less in intact files."""

MAX_OUTAGE_S = 600
"""A larger timestamp jump in every stream of an MPEG file is a timestamp reset, not a gap."""

_MAX_REORDERED_FRAMES = 16  # The maximum frame reordering depth of H.264.
_MAX_REORDER_S = 0.5  # Frame reordering displaces a timestamp by less.
_MAX_INTERLEAVE_S = 10  # Adjacent audio and video packets in the file differ in time by less.


def find_start_timestamp(file: BinaryIO, container: InputContainer) -> float:
    """Return the timestamp that a player shows as zero, in seconds: that of the first audio or video frame."""
    start = None if container.start_time is None else container.start_time / av.time_base
    video_stream = get_video_stream(container)
    if get_format_name(container) in MPEG_STREAM_FORMATS:
        return _find_first_program_start(container)
    if get_format_name(container) == "ogg":
        return _find_ogg_start(file, container)
    if video_stream is None or (start is not None and start <= TOLERANCE_S):
        return start or 0.0
    # Without a video decoder, FFmpeg may miss the start time of video with reordered frames, and report that of the
    # audio.
    with open_container(file) as reopened:
        indices = [video_stream.index, *(stream.index for stream in reopened.streams.audio)]
        packets = islice(iter_readable_packets(reopened, indices), _MAX_REORDERED_FRAMES)
        starts = [
            float(packet.pts * packet.time_base)
            for packet in packets
            if packet.pts is not None and not packet.is_discard
        ]
    return min(starts if start is None else [start, *starts], default=0.0)


def _find_ogg_start(file: BinaryIO, container: InputContainer) -> float:
    starts = (
        float(stream.start_time * stream.time_base) + measure_ogg_start_offset(file, container, stream).offset_s
        for stream in container.streams
        if stream.start_time is not None and stream.time_base and stream.type in ("audio", "video")
    )
    return min(starts, default=0.0)


def _find_first_program_start(container: InputContainer) -> float:
    """Return the start of the first MPEG program, in seconds.

    FFmpeg reports the earliest start of all streams, including those of later programs with another timeline.
    """
    starts = {
        stream.index: float(stream.start_time * stream.time_base)
        for stream in container.streams
        if stream.start_time is not None and stream.time_base and stream.type in ("audio", "video")
    }
    leading_indices = [stream.index for stream in (*container.streams.video[:1], *container.streams.audio[:1])]
    leading_s = min((starts[index] for index in leading_indices if index in starts), default=-np.inf)
    return min((start for start in starts.values() if start > leading_s - 1), default=0.0)


class VideoTimestampIndex:
    """Distinguishes an audio gap, during which the video continues, from a reset of the file's timestamps.

    The file is read on the first lookup, which a file with regular timestamps never needs.
    """

    def __init__(self, file: BinaryIO, origin_s: float) -> None:
        self._file, self._origin_s = file, origin_s

    def find_origin(self, position: int | None, timestamp_s: float) -> float | None:
        """Return the offset to subtract from `timestamp_s`, of the audio at byte `position`, to get playback time.

        Return None if no video packet near `position` has a similar timestamp.
        """
        if position is None:
            return None
        positions, timestamps, origins = self._timeline
        next_index = int(np.searchsorted(positions, position))
        # Try the two adjacent video frames, and then the other frames of the MPEG packets that contain them.
        for first_index, last_index in (
            (next_index - 1, next_index),
            _find_adjacent_packet_frames(positions, next_index),
        ):
            nearby = slice(max(first_index, 0), last_index + 1)
            distances = np.abs(timestamps[nearby] - timestamp_s)
            if len(distances) and distances.min() <= _MAX_INTERLEAVE_S:
                return float(origins[nearby][distances.argmin()])
        return None

    @cached_property
    def _timeline(self) -> tuple[Array, Array, Array]:
        """The byte offset, the timestamp and the timeline origin of each video frame, as arrays of shape (frames,)."""
        with open_container(self._file) as container:
            video_stream = get_video_stream(container)
            packets = () if video_stream is None else iter_readable_packets(container, [video_stream.index])
            rows = (
                (packet.pos or 0, float(timestamp * packet.time_base))
                for packet in packets
                if (timestamp := packet.pts if packet.dts is None else packet.dts) is not None
            )
            pairs: Array = np.fromiter(rows, np.dtype((np.float64, 2)))
        positions, timestamps = pairs.T
        if len(positions) < 2:
            return np.empty(0), np.empty(0), np.empty(0)
        positions = np.maximum.accumulate(positions)  # Only the first frame in an MPEG packet has a position.
        # A running median removes isolated corrupt timestamps, and preserves persistent steps.
        medians = np.median(sliding_window_view(np.pad(timestamps, 1, "reflect"), 3), axis=1)
        timestamps = np.where(np.abs(timestamps - medians) > _MAX_REORDER_S, medians, timestamps)
        steps = np.diff(timestamps)
        resets = np.where((steps < -_MAX_REORDER_S) | (steps > MAX_OUTAGE_S), steps - np.median(steps), 0)
        is_origin_corrupt = abs(timestamps[0] - self._origin_s) > MAX_OUTAGE_S
        first_origin = timestamps[0] if is_origin_corrupt else self._origin_s
        return positions, timestamps, first_origin + np.concatenate([[0], np.cumsum(resets)])


def _find_adjacent_packet_frames(positions: Array, next_index: int) -> tuple[int, int]:
    """Return the indices of the first and last frames in the packets of frames `next_index - 1` and `next_index`."""
    before, after = positions[max(next_index - 1, 0) :][:1], positions[next_index:][:1]
    first_index = np.searchsorted(positions, before.min(initial=np.inf))
    return int(first_index), int(np.searchsorted(positions, after.min(initial=np.inf), "right")) - 1
