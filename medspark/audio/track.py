"""Decode one audio track into blocks that are aligned with the container's timestamps."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, cast

import av
import numpy as np

from medspark.audio.downmix import Downmixer, to_mono
from medspark.audio.timestamp_alignment import FrameGroup, TimestampAligner
from medspark.core.arrays import Array

SUPPORTED_SAMPLE_RATES = range(100, 768_001)
"""In Hz. A frame with any other sample rate is treated as corrupt."""

_MAX_GROUP_S = 0.25  # The maximum duration of a frame group.
_GROUP_TOLERANCE_S = 0.002  # The rounding error of millisecond timestamps is smaller.


class AudioBlock(NamedTuple):
    """Mono float32 samples. The rate can change from one block to the next."""

    samples: Array
    rate: int


@dataclass
class DecodeErrorCounts:
    """The decoding errors, accumulated over all tracks of a recording."""

    failed_packet_count: int = 0
    invalid_sample_count: int = 0
    has_demux_error: bool = False
    unsupported_rate: int | None = None


class TrackDecoder:
    """An iterable of a track's audio blocks. `packets` may belong to several streams that do not overlap in time."""

    def __init__(
        self,
        packets: Iterable[av.Packet[av.AudioStream]],
        *,
        aligner: TimestampAligner,
        errors: DecodeErrorCounts,
        block_size: int,
    ) -> None:
        self._packets, self._errors, self._block_size = packets, errors, block_size
        self._overlap_s = 0.0
        self._downmixer = Downmixer()
        self.aligner = aligner
        self.last_position = 0

    def __iter__(self) -> Iterator[AudioBlock]:
        fifo, block_size = av.AudioFifo(), self._block_size
        for correction_s, group in self.aligner.align_groups(self._iter_frame_groups()):
            if correction_s:
                yield from self._drain_fifo(fifo, include_partial=True)
                yield from self._apply_correction(correction_s, group.frames[0].rate)
            for frame in group.frames:
                frame.pts = None
                try:
                    fifo.write(frame)
                except ValueError:  # The sample rate, channel layout or sample format has changed.
                    yield from self._drain_fifo(fifo, include_partial=True)
                    fifo, self._downmixer = av.AudioFifo(), Downmixer()
                    fifo.write(frame)
            if fifo.samples >= block_size:
                yield from self._drain_fifo(fifo, include_partial=False)
        yield from self._drain_fifo(fifo, include_partial=True)

    def _apply_correction(self, correction_s: float, rate: int) -> Iterator[AudioBlock]:
        """Yield silence for a gap, or record an overlap, which `_drain_fifo` drops from the following audio."""
        gap_s = correction_s - self._overlap_s
        self._overlap_s = max(-gap_s, 0)
        gap_size = round(gap_s * rate)
        for start in range(0, gap_size, self._block_size):
            yield AudioBlock(samples=np.zeros(min(self._block_size, gap_size - start), np.float32), rate=rate)

    def _drain_fifo(self, fifo: av.AudioFifo, *, include_partial: bool) -> Iterator[AudioBlock]:
        """Yield the full blocks in `fifo` as mono, and the final partial block if `include_partial`."""
        while (frame := fifo.read(self._block_size, partial=include_partial)) is not None:
            samples, invalid_count = to_mono(frame, self._downmixer)
            self._errors.invalid_sample_count += invalid_count
            if self._overlap_s:
                dropped_count = round(self._overlap_s * frame.rate)
                self._overlap_s = max(dropped_count - len(samples), 0) / frame.rate
                samples = samples[dropped_count:]
            if len(samples):
                yield AudioBlock(samples=samples, rate=frame.rate)

    def _iter_frame_groups(self) -> Iterator[FrameGroup]:
        """Decode the packets and yield frame groups. The loop runs per packet, so it uses local variables for speed."""
        errors, stream_index, position, rate = self._errors, None, None, SUPPORTED_SAMPLE_RATES[0]
        frames: list[av.AudioFrame] = []
        start_s, duration_s, start_position, follows_packet_loss = None, 0.0, None, False
        error_count = 0
        for packet in self._packets:
            if packet.stream_index != stream_index:
                stream = cast(av.AudioStream, packet.stream)
                stream_index, decode = packet.stream_index, stream.codec_context.decode
                time_base = float(stream.time_base or 0)
            position = packet.pos or position
            try:
                decoded_frames = decode(packet)
            except av.FFmpegError:
                error_count += 1
                continue
            for frame in decoded_frames:
                if frame.rate != rate:
                    if frame.rate not in SUPPORTED_SAMPLE_RATES:
                        error_count, errors.unsupported_rate = error_count + 1, frame.rate
                        continue
                    rate = frame.rate
                pts = frame.pts
                is_contiguous = pts is None or (
                    start_s is not None
                    and -_GROUP_TOLERANCE_S < pts * time_base - start_s - duration_s < _GROUP_TOLERANCE_S
                )
                if error_count or duration_s > _MAX_GROUP_S or not (is_contiguous and frames):
                    if frames:
                        yield FrameGroup(
                            frames=frames,
                            timestamp_s=start_s,
                            duration_s=duration_s,
                            position=start_position,
                            follows_packet_loss=follows_packet_loss,
                        )
                    # A single undecodable packet at either end is a tag or a partial frame, not lost audio.
                    follows_packet_loss = error_count > (0 if frames else 1)
                    errors.failed_packet_count += error_count if follows_packet_loss else 0
                    frames, duration_s, error_count = [], 0.0, 0
                    start_s, start_position = None if pts is None else pts * time_base, position
                frames.append(frame)
                duration_s += frame.samples / rate
        if frames:
            yield FrameGroup(
                frames=frames,
                timestamp_s=start_s,
                duration_s=duration_s,
                position=start_position,
                follows_packet_loss=follows_packet_loss,
            )
        errors.failed_packet_count += error_count if error_count > 1 or not frames else 0
        self.last_position = position or 0
