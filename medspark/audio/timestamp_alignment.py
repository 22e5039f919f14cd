"""Align decoded audio with the container's timestamps, so that times match those that a player shows."""

from collections import deque
from collections.abc import Iterator
from itertools import count, pairwise
from math import inf
from typing import Any, BinaryIO, NamedTuple

import av
from av.container import InputContainer

from medspark.audio.bursts import BurstTracker, Drift
from medspark.audio.container import MPEG_STREAM_FORMATS, get_format_name
from medspark.audio.video_timestamps import MAX_OUTAGE_S, TOLERANCE_S, VideoTimestampIndex, find_start_timestamp

TIMESTAMPED_FORMATS = {*MPEG_STREAM_FORMATS, "mov", "matroska", "avi", "flv", "asf", "ogg", "rm", "mxf", "nut", "wtv"}
"""Formats that store timestamps. In other formats FFmpeg estimates them, so their drift is not significant."""

_MIN_PACKET_LOSS_S = 0.002  # After a decoding error, a longer gap is lost audio.
_ROUNDING_S = 0.005  # A smaller step between frames is rounding or drift, not lost audio.
_MAX_UNVERIFIED_GAP_S = 1.0  # Timestamp gaps up to this size are accepted without checking the video stream.
_MAX_OVERLAP_S = 2.0  # A longer backward jump is a timestamp reset, and the audio after it is not a repetition.
_LOOKAHEAD_S = 10.0  # A corrupt timestamp displaces a whole Matroska cluster, Ogg page or MPEG packet.
_MIN_PERSISTENT_S = 0.5  # Less audio at the end of a file may depend on a single corrupt timestamp.


class FrameGroup(NamedTuple):
    """Frames with contiguous timestamps. Checking the timestamps per group is cheaper than per frame."""

    frames: list[av.AudioFrame]
    timestamp_s: float | None
    duration_s: float
    position: int | None
    """The byte offset of the first frame in the file."""
    follows_packet_loss: bool
    """Whether the packets before it failed to decode."""


class TimestampAligner:
    """Compares the timestamps of one track with the duration of the audio decoded so far.

    The difference, the lag, is corrected once it exceeds `TOLERANCE_S`, even if it accumulated in small steps. After a
    seek, `from_s` is the time at which the output starts.
    """

    def __init__(self, file: BinaryIO, container: InputContainer, from_s: float = 0) -> None:
        format_name = get_format_name(container)
        self._can_reset = format_name in MPEG_STREAM_FORMATS
        self._is_timestamped = format_name in TIMESTAMPED_FORMATS
        self._origin_s = find_start_timestamp(file, container)
        self._video_index = VideoTimestampIndex(file, self._origin_s)
        has_duration = container.duration and not self._can_reset
        self._max_timestamp_s = self._origin_s + (container.duration or 0) / av.time_base + 1 if has_duration else inf
        self._origin_s += from_s
        self._has_seeked = from_s > 0
        self._buffered_groups: deque[FrameGroup] = deque()
        self.bursts = BurstTracker()
        self.missing_s = 0.0
        self.has_jumped = False
        self.end_timestamp_s = 0.0

    def is_before_start(self, packet: av.Packet[Any]) -> bool:
        """Return whether `packet` precedes `from_s`, because a seek ends before its target."""
        return self._has_seeked and (packet.pts is None or packet.pts * float(packet.time_base or 0) < self._origin_s)

    def align_groups(self, groups: Iterator[FrameGroup]) -> Iterator[tuple[float, FrameGroup]]:
        """Yield (correction_s, group). A positive correction is silence to insert, and a negative one audio to drop."""
        # `expected` is the timestamp at which the audio so far ends, and `previous_end` the end timestamp of the
        # previous group.
        expected = previous_end = self._origin_s
        has_started = False
        while group := self._buffered_groups.popleft() if self._buffered_groups else next(groups, None):
            timestamp = previous_end if group.timestamp_s is None else group.timestamp_s
            lag, step, correction = timestamp - expected, timestamp - previous_end, 0.0
            if self._has_seeked and not has_started:
                correction, expected = lag, timestamp
                # Only `max_burst_s` matters here: a seek that lands in a burst is repeated from the start.
                self.bursts.absorb_lag(lag, 0.0, self._iter_drifts(groups, timestamp + group.duration_s))
            elif group.follows_packet_loss and _MIN_PACKET_LOSS_S < step <= TOLERANCE_S:
                correction = step
                self.missing_s += step if has_started else 0
                expected += step
            elif not has_started and TOLERANCE_S / 2 < lag <= TOLERANCE_S:
                # This is codec delay. Counted as lag, it would turn minimal jitter into a gap.
                expected = timestamp
            elif abs(lag) > TOLERANCE_S:
                lookahead = self._iter_drifts(groups, timestamp + group.duration_s)
                absorbed = (
                    self.bursts.absorb_lag(lag, expected - self._origin_s, lookahead) if self._is_timestamped else None
                )
                drifts = [] if absorbed == lag else self._collect_lookahead(groups, timestamp + group.duration_s, lag)
                if absorbed is None and _is_timestamp_outlier(lag, drifts):
                    timestamp = expected
                else:
                    absorbed = self.bursts.absorb_final_jump(lag) if absorbed is None else absorbed
                    lag, step = lag - absorbed, step - absorbed
                    if abs(lag) > TOLERANCE_S:
                        correction = self._compute_correction(
                            group, timestamp=timestamp, lag=lag, step=step, drifts=drifts
                        )
                        self.missing_s += max(correction, 0) if has_started and step > _ROUNDING_S else 0
                        self.has_jumped |= abs(step) > _MAX_UNVERIFIED_GAP_S
                    self._origin_s += absorbed + lag - correction
                    expected = timestamp
            expected, previous_end, has_started = expected + group.duration_s, timestamp + group.duration_s, True
            yield correction, group
        audio_duration_s = expected - self._origin_s
        self.end_timestamp_s = max(previous_end, audio_duration_s)

    def _collect_lookahead(self, groups: Iterator[FrameGroup], end_s: float, lag: float) -> list[Drift]:
        """Decode and buffer enough groups after the one that ends at `end_s` to classify `lag`. Return their drifts."""
        if abs(lag) > _MAX_UNVERIFIED_GAP_S:
            lookahead_s = _LOOKAHEAD_S
        else:
            lookahead_s = _MIN_PERSISTENT_S if lag > 0 else _MAX_OVERLAP_S + _MIN_PERSISTENT_S
        drifts = []
        for drift in self._iter_drifts(groups, end_s):
            drifts.append(drift)
            if drift.audio_s >= lookahead_s:
                break
        return drifts

    def _iter_drifts(self, groups: Iterator[FrameGroup], end_s: float) -> Iterator[Drift]:
        """Yield the drift of each group after the one that ends at `end_s`, decoding and buffering on demand."""
        audio_s = drift_s = 0.0
        for index in count():
            if index == len(self._buffered_groups):
                if (group := next(groups, None)) is None:
                    return
                self._buffered_groups.append(group)
            group = self._buffered_groups[index]
            drift_s = drift_s if group.timestamp_s is None else group.timestamp_s - end_s - audio_s
            audio_s += group.duration_s
            yield Drift(audio_s=audio_s, drift_s=drift_s)

    def _compute_correction(
        self, group: FrameGroup, *, timestamp: float, lag: float, step: float, drifts: list[Drift]
    ) -> float:
        """Return the seconds of a persistent `lag` that are a gap or an overlap, not a timestamp error or reset.

        Args:
            group: The frame group at which the lag exceeded `TOLERANCE_S`.
            timestamp: The timestamp of `group` in seconds.
            lag: `timestamp` minus the expected timestamp.
            step: The part of `lag` that arose immediately before `group`.
            drifts: The drifts of the following groups.
        """
        is_within_file = timestamp < self._max_timestamp_s
        if not self._is_timestamped:
            return step if TOLERANCE_S < step < MAX_OUTAGE_S and is_within_file else 0.0
        if lag < 0 and _has_stalled_timestamps(drifts):
            return 0.0
        if abs(step) <= TOLERANCE_S:
            return 0.0 if _has_wrong_time_base(step, group.duration_s, drifts) else lag
        if step < 0 and not self._can_reset:
            return lag if lag > -_MAX_OVERLAP_S else 0.0
        if 0 < step <= _MAX_UNVERIFIED_GAP_S:
            return lag
        is_persistent = group.duration_s + (drifts[-1].audio_s if drifts else 0) > _MIN_PERSISTENT_S
        if is_persistent and is_within_file and not self._can_reset:
            return lag
        video_origin_s = self._video_index.find_origin(group.position, timestamp)
        if video_origin_s is None:
            max_gap_s = MAX_OUTAGE_S if is_persistent else _LOOKAHEAD_S
            return lag if 0 < lag < max_gap_s and is_within_file else 0.0
        video_lag = lag + self._origin_s - video_origin_s
        is_overlap = abs(video_lag - lag) < TOLERANCE_S and lag > -_MAX_OVERLAP_S
        return video_lag if video_lag > TOLERANCE_S or is_overlap else 0.0


def _is_timestamp_outlier(lag: float, drifts: list[Drift]) -> bool:
    """Return whether the following timestamps revert to the previous timeline, so that the current one is corrupt."""
    return any(abs(lag + drift.drift_s) < min(abs(lag) / 2, _MAX_UNVERIFIED_GAP_S) for drift in drifts)


def _has_stalled_timestamps(drifts: list[Drift]) -> bool:
    """Return whether the timestamps are constant throughout `drifts`. Aligning to them would drop all the audio."""
    return bool(drifts) and abs(drifts[-1].drift_s + drifts[-1].audio_s) < 0.1 * drifts[-1].audio_s


def _has_wrong_time_base(step: float, duration_s: float, drifts: list[Drift]) -> bool:
    """Return whether every timestamp advances over twice as fast as the audio, as with a wrong time base."""
    drifts_s = [0.0, *(drift.drift_s for drift in drifts)]
    return step > duration_s and all(current - previous > duration_s for previous, current in pairwise(drifts_s))
