"""Decode a file's audio: select the track, and report the status and any data loss."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import BinaryIO, cast

import av
from av.container import InputContainer

from medspark.audio.container import HEADERLESS_FORMATS, ReadError, get_file_size, get_format_name, open_container
from medspark.audio.header import CheckedFile, check_header
from medspark.audio.seeking import SeekRequest
from medspark.audio.track import AudioBlock
from medspark.audio.track_mixer import DurationLimitError, TrackMixer
from medspark.audio.track_selection import find_continuation_streams, group_audio_streams
from medspark.audio.types import DecodeResult
from medspark.core.location import Location

_STATUS_PRIORITY = ("ok", "partial", "failed", "silent", "no_audio")
_MAX_TAIL_S = 1.0  # If an MPEG-TS continues longer after its audio ends, the audio may have moved to another PID.


def decode_audio[T](
    location: Location,
    consume: Callable[[Iterable[AudioBlock]], T],
    *,
    max_hours: float,
    block_windows: int = 4,
    seek_request: SeekRequest | None = None,
) -> DecodeResult[T]:
    """Pass the default track's blocks to `consume`, or the next track's if it is silent or undecodable.

    Args:
        location: The media file.
        consume: Computes the result from the blocks. It may be called again for the same track, and only its last
            result is used: audio far above full scale is attenuated on a second pass, once its peak is known.
        max_hours: A longer recording gets the status `failed`.
        block_windows: The block size, in multiples of `downmix.WINDOW_SIZE` samples.
        seek_request: If set, the audio starts at its `target_s`, and the first few blocks may be empty.

    Returns:
        The status, and the return value of `consume` if the status is `ok` or `partial`.
    """
    try:
        with location.open() as file:
            if not get_file_size(file):
                return DecodeResult("failed", "the file is empty")
            selector = _TrackSelector(
                checked_file=check_header(file),
                consume=consume,
                max_duration_s=max_hours * 3600,
                block_windows=block_windows,
                seek_request=seek_request,
            )
            return selector.decode_best_track()
    except DurationLimitError:
        return DecodeResult("failed", f"longer than the limit of {max_hours:g} hours (index.max_hours)")
    except av.FFmpegError as error:
        return DecodeResult("failed", f"not a media file, or its header is damaged or missing ({error.strerror})")
    except (OSError, ReadError) as error:
        return DecodeResult(
            "failed", f"could not be read: {getattr(error, 'strerror', None) or error}", is_transient=True
        )


@dataclass
class _TrackSelector[T]:
    """Decodes a file's audio track groups in order, until one has usable audio."""

    checked_file: CheckedFile
    consume: Callable[[Iterable[AudioBlock]], T]
    max_duration_s: float
    block_windows: int
    seek_request: SeekRequest | None

    @property
    def file(self) -> BinaryIO:
        return self.checked_file.file

    def decode_best_track(self) -> DecodeResult[T]:
        """Return the first successful result, or else the one whose status is first in `_STATUS_PRIORITY`."""
        failures = []
        for decode_result in self._iter_track_results():
            if decode_result.result is not None:
                return decode_result
            failures.append(decode_result)
        return min(failures, key=lambda decode_result: _STATUS_PRIORITY.index(decode_result.status))

    def _iter_track_results(self, *, full_probe_format: str | None = None) -> Iterator[DecodeResult[T]]:
        """Yield each track group's result. A headerless file with no audio stream is retried with a full probe."""
        group_index, group_count = 0, 1
        while group_index < group_count:
            with open_container(self.file, full_probe_format=full_probe_format) as container:
                track_groups = group_audio_streams(container)
                format_name = get_format_name(container)
                decode_result = (
                    self._decode_track_group(container, track_groups[group_index], full_probe_format)
                    if track_groups
                    else _build_no_audio_result(container)
                )
            yield decode_result
            group_index, group_count = group_index + 1, len(track_groups)
        if format_name in HEADERLESS_FORMATS and not full_probe_format and not track_groups:
            yield from self._iter_track_results(full_probe_format=format_name)

    def _decode_track_group(
        self, container: InputContainer, streams: Sequence[av.AudioStream], full_probe_format: str | None
    ) -> DecodeResult[T]:
        """Decode one track group. If an MPEG-TS track has gaps, decode it again with its continuation streams."""
        if streams[0].codec_context is None:
            return DecodeResult("failed", "the sound's codec is not supported")
        decode_result, mixer = self._decode_streams(container, streams, full_probe_format, is_sequential=False)
        if get_format_name(container) == "mpegts" and _has_audio_gaps(mixer, get_file_size(self.file)):
            with open_container(self.file, full_probe_format="mpegts") as probed:
                first_stream = next((stream for stream in probed.streams.audio if stream.id == streams[0].id), None)
                if (
                    first_stream is not None
                    and first_stream.codec_context is not None
                    and len(continuation_streams := find_continuation_streams(probed, first_stream)) > 1
                ):
                    decode_result, _ = self._decode_streams(probed, continuation_streams, "mpegts", is_sequential=True)
        return decode_result

    def _decode_streams(
        self,
        container: InputContainer,
        streams: Sequence[av.AudioStream],
        full_probe_format: str | None,
        *,
        is_sequential: bool,
    ) -> tuple[DecodeResult[T], TrackMixer]:
        """Decode `streams`, and repeat with corrected parameters if the seek or the gain proves wrong.

        `full_probe_format` is the argument that `container` was opened with.
        """
        indices, allow_seek, gain = [stream.index for stream in streams], True, 1.0
        with ExitStack() as stack:
            while True:
                mixer = TrackMixer(
                    self.file,
                    container,
                    streams,
                    is_sequential=is_sequential,
                    stack=stack,
                    max_duration_s=self.max_duration_s,
                    block_windows=self.block_windows,
                    seek_request=self.seek_request,
                    allow_seek=allow_seek,
                    gain=gain,
                )
                result = self.consume(mixer)
                if mixer.has_seeked_into_burst():
                    allow_seek = False
                elif gain == 1 and mixer.compute_gain() < 1:
                    gain = mixer.compute_gain()
                else:
                    return _build_decode_result(mixer, result, self.checked_file), mixer
                del result  # The features of a long recording are too large to hold twice.
                container = stack.enter_context(open_container(self.file, full_probe_format=full_probe_format))
                streams = [cast(av.AudioStream, container.streams[index]) for index in indices]


def _has_audio_gaps(mixer: TrackMixer, file_size: int) -> bool:
    """Return whether the first track starts late, has a timestamp jump, or ends before the file does."""
    track = mixer.tracks[0]
    tail_bytes = file_size - track.last_position
    ends_early = mixer.is_finished and tail_bytes * mixer.duration_s >= _MAX_TAIL_S * track.last_position
    return ends_early or track.aligner.has_jumped


def _build_no_audio_result[T](container: InputContainer) -> DecodeResult[T]:
    if container.streams:
        return DecodeResult("no_audio", "the file has no sound track")
    return DecodeResult("failed", "the file holds no streams")


def _build_decode_result[T](mixer: TrackMixer, result: T, checked_file: CheckedFile) -> DecodeResult[T]:
    """Derive the status and the reason from the errors that `mixer` recorded. The reason texts are stored."""
    errors, duration_s = mixer.errors, mixer.duration_s
    if not duration_s and errors.unsupported_rate is not None:
        return DecodeResult("failed", f"the sample rate of {errors.unsupported_rate} Hz is not supported")
    is_truncated = checked_file.is_truncated or mixer.is_truncated()
    possible_losses = (
        (is_truncated, f"cut off after {duration_s:.1f} s"),
        (errors.has_demux_error and not is_truncated, f"unreadable after {duration_s:.1f} s"),
        (
            checked_file.unreachable_bytes,
            f"{checked_file.unreachable_bytes} bytes after the declared data were not decoded",
        ),
        (errors.failed_packet_count, f"{errors.failed_packet_count} packets did not decode"),
        (mixer.missing_s, f"{mixer.missing_s:.2f} s of sound are missing"),
        (errors.invalid_sample_count, f"{errors.invalid_sample_count} samples were not numbers"),
    )
    losses = "; ".join(text for has_occurred, text in possible_losses if has_occurred)
    if not duration_s:
        if losses:
            return DecodeResult("failed", f"no sound could be decoded: {losses}")
        return DecodeResult("no_audio", "the sound track is empty")
    if mixer.is_silent:
        return DecodeResult(status="silent", reason=losses or None, duration_s=duration_s)
    return DecodeResult(
        status="partial" if losses else "ok", reason=losses or None, duration_s=duration_s, result=result
    )
