"""Recognize packets that were timestamped on arrival, in bursts, as network cameras do.

Within a burst the timestamps advance more slowly than the audio, and between bursts they jump forward by the
difference. No audio is duplicated or lost, so the slow part is not an overlap and the jump is not a gap.
"""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from medspark.audio.video_timestamps import TOLERANCE_S

_MAX_LOOKAHEAD_S = 60.0
_MAX_INTERPOLATED_S = 1.2  # The frames of one MPEG packet or Ogg page get regular timestamps, even within a burst.
_MIN_STEP_S = 0.002  # Smaller changes in drift are rounding errors.
_MIN_DRIFT_RATE = 0.1  # Seconds of drift per second of audio. Clock skew and encoder padding cause less.
_STALL_DRIFT_RATE, _MIN_STALL_S = 0.75, 2.5  # A stall is too long to be an overlap whose timestamps were clamped.
_MAX_JITTER_S = 0.5  # A smaller gap between two bursts is network jitter.


class Drift(NamedTuple):
    """A following frame group: the audio duration up to its end, and its lag minus that of the current group."""

    audio_s: float
    drift_s: float


class _Compression(NamedTuple):
    """Audio of `duration_s` over which the timestamps fall behind by `deficit_s`, and the jump that follows it."""

    duration_s: float
    deficit_s: float
    jump_s: float


class BurstTracker:
    """Account for the part of a track's timestamp lag that bursts explain."""

    def __init__(self) -> None:
        self._deficit_s = 0.0  # How far bursts have put the timestamps behind the audio.
        self._classified_until_s = -inf
        self._is_in_burst = False
        self.max_burst_s = 0.0

    def absorb_lag(self, lag_s: float, position_s: float, lookahead: Iterator[Drift]) -> float | None:
        """Return the part of `lag_s` that is due to a burst, or None if the current frame group is not in one.

        Args:
            lag_s: The group's timestamp minus the expected one.
            position_s: The duration of the audio before the group.
            lookahead: The following groups. They are decoded only as far as they are consumed.
        """
        if lag_s < -2 * _MAX_INTERPOLATED_S:  # The timestamps were reset, or this one is corrupt.
            return None
        if lag_s < 0 and position_s <= self._classified_until_s:
            return self._record_absorbed(lag_s) if self._is_in_burst else None
        compression = _measure_compression(lookahead)
        if compression is None:
            return None
        self._classified_until_s = position_s + compression.duration_s + _MAX_INTERPOLATED_S
        self._is_in_burst = lag_s > 0 or self.max_burst_s > 0 or _is_burst(compression)
        if not self._is_in_burst:
            return None
        self.max_burst_s = max(self.max_burst_s, compression.deficit_s)
        if lag_s < 0:
            return self._record_absorbed(lag_s)
        # The jump compensates for the previous burst if that was timestamped at its start, or for this burst if it is
        # timestamped at its end.
        gap_s = lag_s - max(self._deficit_s, 0)
        if lag_s - compression.deficit_s > -_MAX_JITTER_S:
            gap_s = min(gap_s, lag_s - compression.deficit_s)
        return self._record_absorbed(lag_s - gap_s if gap_s > _MAX_JITTER_S else lag_s)

    def absorb_final_jump(self, lag_s: float) -> float:
        """Return the part of `lag_s`, at a frame group outside any burst, that compensates for earlier bursts."""
        return self._record_absorbed(max(min(lag_s, self._deficit_s), 0))

    def _record_absorbed(self, lag_s: float) -> float:
        self._deficit_s -= lag_s
        return lag_s


def _is_burst(compression: _Compression) -> bool:
    """Return whether `compression` is a burst, not an overlap whose timestamps a muxer clamped to be monotonic."""
    duration_s, deficit_s, jump_s = compression
    return jump_s > deficit_s / 2 or (duration_s >= _MIN_STALL_S and deficit_s > _STALL_DRIFT_RATE * duration_s)


def _measure_compression(lookahead: Iterator[Drift]) -> _Compression | None:
    """Measure how far the timestamps fall behind the audio. Return None if they do not, or do in a single step."""
    min_drift, step_count, jump_s = Drift(audio_s=0.0, drift_s=0.0), 0, 0.0
    for drift in lookahead:
        step_s = drift.drift_s - min_drift.drift_s
        if step_s > TOLERANCE_S:
            jump_s = step_s
            break
        if step_s < -2 * _MAX_INTERPOLATED_S or drift.audio_s > _MAX_LOOKAHEAD_S:
            break
        if step_s < -_MIN_STEP_S - _MIN_DRIFT_RATE * (drift.audio_s - min_drift.audio_s):
            min_drift, step_count = drift, step_count + 1
        elif drift.audio_s - min_drift.audio_s > _MAX_INTERPOLATED_S:
            break
    if step_count < 2 or min_drift.drift_s > -TOLERANCE_S:
        return None
    return _Compression(duration_s=min_drift.audio_s, deficit_s=-min_drift.drift_s, jump_s=jump_s)
