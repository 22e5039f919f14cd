"""Produce the mono audio by which a file is indexed: one track, or the mix of several."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import dropwhile, zip_longest
from typing import Any, BinaryIO

import av
import numpy as np
from av.container import InputContainer

from medspark.audio.container import get_format_name, measure_ogg_start_offset, open_container, select_streams
from medspark.audio.downmix import WINDOW_SIZE, Downmixer
from medspark.audio.level import LevelMeter
from medspark.audio.resample import resample_blocks
from medspark.audio.seeking import SeekRequest, seek_container
from medspark.audio.timestamp_alignment import TimestampAligner
from medspark.audio.track import SUPPORTED_SAMPLE_RATES, AudioBlock, DecodeErrorCounts, TrackDecoder
from medspark.audio.truncation import is_track_truncated, read_declared_duration
from medspark.core.arrays import Array

_MAX_SILENT_AMPLITUDE = 2e-4  # Peak-to-peak, so any DC offset is ignored. At -80 dBFS, the signal is at most dither.
_MAX_SCALED_SAMPLE = 32768.0  # A sample that is larger after the gain is applied is corrupt.
_MAX_SEEKABLE_BURST_S = 0.5  # A seek into a burst is inaccurate by up to the duration of the burst.
_MAX_SHARED_PASS_OFFSET_S = 10  # Tracks whose starts and durations agree to within this are demuxed in one pass.


class DurationLimitError(Exception):
    """The recording is longer than `max_duration_s`."""


class TrackMixer:
    """An iterable of a recording's mono blocks. After iteration, the attributes hold the duration and the errors.

    Args:
        file: The open media file.
        container: The container of `file`.
        streams: The streams to decode.
        is_sequential: Whether `streams` continue each other in time. Otherwise they are mixed.
        stack: Closes any additional containers that are opened for `streams`.
        max_duration_s: Iteration raises DurationLimitError beyond this duration.
        block_windows: The block size, in multiples of `WINDOW_SIZE` samples.
        seek_request: If set, the audio starts at its `target_s`.
        allow_seek: If false, `target_s` is reached by decoding from the start.
        gain: The factor by which every sample is multiplied.
    """

    def __init__(
        self,
        file: BinaryIO,
        container: InputContainer,
        streams: Sequence[av.AudioStream],
        *,
        is_sequential: bool,
        stack: ExitStack,
        max_duration_s: float,
        block_windows: int,
        seek_request: SeekRequest | None = None,
        allow_seek: bool = True,
        gain: float = 1.0,
    ) -> None:
        self._file, self._max_duration_s, self._block_size = file, max_duration_s, block_windows * WINDOW_SIZE
        self.errors = DecodeErrorCounts()
        self._gain, self._meter = gain, LevelMeter(is_lossless=streams[0].codec_context.codec.lossless)
        self.duration_s = 0.0
        self.is_silent = True
        self.is_finished = False
        from_s = (
            seek_container(file, container, streams[0], seek_request)
            if seek_request and allow_seek and not is_sequential
            else 0.0
        )
        self._has_seeked = from_s > 0
        self._discard_s = seek_request.target_s - from_s if seek_request else 0.0
        if is_sequential or len(streams) == 1:
            packet_iterators = [_iter_packets(container, streams, self.errors)]
        else:
            packet_iterators = _create_packet_iterators(file, container, streams, stack, self.errors)
            rates = (stream.codec_context.rate for stream in streams)
            self._mix_rate = max(
                (rate for rate in rates if rate in SUPPORTED_SAMPLE_RATES), default=SUPPORTED_SAMPLE_RATES[0]
            )
        start_offsets = [
            measure_ogg_start_offset(file, container, stream) for stream in streams[: len(packet_iterators)]
        ]
        if not from_s:
            packet_iterators = [
                start_offset.correct_timestamps(packets)
                for start_offset, packets in zip(start_offsets, packet_iterators, strict=True)
            ]
        aligners = [TimestampAligner(file, container, from_s) for _ in packet_iterators]
        self.tracks = [
            TrackDecoder(
                dropwhile(aligner.is_before_start, packets),
                aligner=aligner,
                errors=self.errors,
                block_size=self._block_size,
            )
            for aligner, packets in zip(aligners, packet_iterators, strict=True)
        ]
        self._declared_durations = [
            read_declared_duration(container, stream, start_offset_s=start_offset.offset_s)
            for stream, start_offset in zip(streams, start_offsets, strict=False)
        ]

    def __iter__(self) -> Iterator[AudioBlock]:
        if any(
            declared and declared.min_duration_s > self._max_duration_s + 1 for declared in self._declared_durations
        ):
            raise DurationLimitError
        for block in self._apply_gain(self.tracks[0] if len(self.tracks) == 1 else self._mix_tracks()):
            discard_count = round((self._discard_s - self.duration_s) * block.rate)
            self.duration_s += len(block.samples) / block.rate
            if self.duration_s > self._max_duration_s:
                raise DurationLimitError
            self.is_silent = self.is_silent and bool(np.ptp(block.samples) < _MAX_SILENT_AMPLITUDE)
            yield block._replace(samples=block.samples[discard_count:]) if discard_count > 0 else block
        self.is_finished = True

    @property
    def missing_s(self) -> float:
        return max(track.aligner.missing_s for track in self.tracks)

    def is_truncated(self) -> bool:
        """Return whether a track ends before its declared duration. It is False unless iteration has finished."""
        return self.is_finished and any(
            is_track_truncated(self._file, declared, track.aligner.end_timestamp_s)
            for track, declared in zip(self.tracks, self._declared_durations, strict=True)
        )

    def has_seeked_into_burst(self) -> bool:
        """Return whether the seek relied on timestamps that are assigned in bursts."""
        return self._has_seeked and any(
            track.aligner.bursts.max_burst_s > _MAX_SEEKABLE_BURST_S for track in self.tracks
        )

    def compute_gain(self) -> float:
        """Return the `gain` that brings the audio read so far within full scale."""
        return self._meter.compute_gain(has_decode_errors=self.errors.failed_packet_count > 0)

    def _apply_gain(self, blocks: Iterable[AudioBlock]) -> Iterator[AudioBlock]:
        """Measure each block, scale it in place, and zero the samples that are still far out of range."""
        invalid_count = 0
        for block in blocks:
            samples = block.samples
            peak = self._meter.measure_block(samples, is_damaged=self.errors.invalid_sample_count > invalid_count)
            if self._gain != 1:
                samples *= np.float32(self._gain)
            if peak * self._gain > _MAX_SCALED_SAMPLE:
                is_invalid = np.abs(samples) > _MAX_SCALED_SAMPLE
                samples[is_invalid] = 0
                self.errors.invalid_sample_count += int(is_invalid.sum())
            invalid_count = self.errors.invalid_sample_count
            yield block

    def _mix_tracks(self) -> Iterator[AudioBlock]:
        """Resample the tracks to a common rate, and downmix them as if they were channels."""
        signals = [
            _split_into_blocks(resample_blocks(track, self._mix_rate), self._block_size) for track in self.tracks
        ]
        downmixer = Downmixer()
        for chunks in zip_longest(*signals, fillvalue=np.empty(0, np.float32)):
            channels = np.zeros((len(chunks), max(map(len, chunks))), np.float32)
            for channel, chunk in zip(channels, chunks, strict=True):
                channel[: len(chunk)] = chunk
            yield AudioBlock(samples=downmixer.mix_channels(list(channels), self._mix_rate)[0], rate=self._mix_rate)


def _split_into_blocks(chunks: Iterable[Array], size: int) -> Iterator[Array]:
    """Yield the samples of `chunks` in arrays of `size` samples. The last array may be shorter."""
    remainder = np.empty(0, np.float32)
    for chunk in chunks:
        remainder = np.concatenate([remainder, chunk]) if len(remainder) else chunk
        while len(remainder) >= size:
            yield remainder[:size]
            remainder = remainder[size:]
    if len(remainder):
        yield remainder


def _iter_packets(
    container: InputContainer, streams: Sequence[av.AudioStream], errors: DecodeErrorCounts
) -> Iterator[av.Packet[Any]]:
    """Yield the packets of `streams`, and then an empty packet for each stream, which flushes its decoder."""
    select_streams(container, [stream.index for stream in streams])
    try:
        packets = container.demux(*streams)
        yield from map(_disable_end_trimming, packets) if get_format_name(container) == "mov" else packets
    except av.FFmpegError:
        errors.has_demux_error = True
        for stream in streams:
            flush_packet: av.Packet[Any] = av.Packet()
            flush_packet.stream = stream
            yield flush_packet
    except IndexError:
        pass  # PyAV raises this after the last packet if streams appeared mid-file.


def _disable_end_trimming(packet: av.Packet[Any]) -> av.Packet[Any]:
    """Disable an MP4 packet's end trimming. If a track starts late, FFmpeg would trim its end by that delay."""
    if packet.has_sidedata("skip_samples"):
        side_data = packet.get_sidedata("skip_samples")
        # Bytes 0-3 count the samples to drop at the start, and 4-7 those at the end.
        memoryview(side_data)[4:8] = bytes(4)
        packet.set_sidedata(side_data)
    return packet


def _create_packet_iterators(
    file: BinaryIO,
    container: InputContainer,
    streams: Sequence[av.AudioStream],
    stack: ExitStack,
    errors: DecodeErrorCounts,
) -> list[Iterator[av.Packet[Any]]]:
    """Return one packet iterator per stream. The iterators are to be consumed in lockstep."""
    first_extent = _get_time_extent(streams[0])
    queues: dict[int, deque[av.Packet[Any]]] = {
        stream.index: deque()
        for stream in streams
        if np.allclose(_get_time_extent(stream), first_extent, atol=_MAX_SHARED_PASS_OFFSET_S)
    }
    shared_packets = _iter_packets(container, [stream for stream in streams if stream.index in queues], errors)

    def iter_shared_packets(index: int) -> Iterator[av.Packet[Any]]:
        while True:
            while queues[index]:
                yield queues[index].popleft()
            if (packet := next(shared_packets, None)) is None:
                return
            queues[packet.stream_index].append(packet)

    def iter_separate_packets(index: int) -> Iterator[av.Packet[Any]]:
        """Demux in a separate container. In a shared pass, a gap in this track would queue all the others."""
        reopened = stack.enter_context(open_container(file))
        return _iter_packets(reopened, [stream for stream in reopened.streams.audio if stream.index == index], errors)

    return [
        iter_shared_packets(stream.index) if stream.index in queues else iter_separate_packets(stream.index)
        for stream in streams
    ]


def _get_time_extent(stream: av.AudioStream) -> tuple[float, float]:
    """Return the start time and the duration of `stream` in seconds."""
    time_base = float(stream.time_base or 0)
    return (stream.start_time or 0) * time_base, (stream.duration or 0) * time_base
