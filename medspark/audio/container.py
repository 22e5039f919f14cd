"""Open a media container with restricted formats and protocols, and read its packets."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice, pairwise
from typing import Any, BinaryIO, NamedTuple

import av
from av.container import InputContainer
from av.stream import Discard, Disposition

# Only self-contained formats are allowed. A playlist (concat, hls, dash) in the corpus could make FFmpeg open
# other files or sockets.
_BASE_OPTIONS = {
    "protocol_whitelist": "none",
    "fflags": "-genpts",  # PyAV's default queues every packet to generate timestamps that only video packets lack.
    "format_whitelist": "mov,matroska,avi,flv,asf,mpeg,mpegts,ogg,rm,mxf,dv,nut,wtv,swf,ivf,h264,hevc,m4v,mpegvideo,"
    "mp3,aac,loas,ac3,eac3,dts,truehd,amr,flac,wav,w64,aiff,au,caf,ape,wv,tta,mpc,mpc8,voc,nistsphere,dsf",
}
# Probe to the end of the file, without buffering the packets.
_FULL_PROBE_OPTIONS = {"probesize": str(2**62), "analyzeduration": str(2**62), "fflags": "-genpts+nobuffer"}
_HEAD_BYTES = 8192
_MAX_PACKET_DURATION_ERROR_S = 0.05  # FFmpeg's maximum error in the duration of a Vorbis packet.

MPEG_STREAM_FORMATS = ("mpegts", "mpeg")
"""Formats that can be split and concatenated at any byte. They declare no duration, and their timestamps may reset."""

HEADERLESS_FORMATS = (*MPEG_STREAM_FORMATS, "flv")
"""Formats in which a stream may first appear anywhere in the file."""


class ReadError(Exception):
    """A storage error, as opposed to a corrupt file. A retry may succeed."""


class _FileReader:
    """A file adapter for PyAV that distinguishes storage errors from the invalid seeks that a corrupt file causes.

    Each instance has its own position, so several containers can be open on one file.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, get_file_size(file)
        self._position = 0

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        if self._position >= self._size:
            return b""
        try:
            self._file.seek(self._position)
            content = self._file.read(size)
        except OSError as error:
            raise ReadError(str(error)) from error
        self._position += len(content)
        return content

    def seek(self, offset: int, whence: int) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            return -1
        self._position = position
        return position


@cache
def _build_container_options() -> dict[str, str]:
    """Return options that allow only audio decoders. FFmpeg would otherwise decode video to probe the streams."""
    codecs = []
    for name in av.codecs_available:
        with suppress(ValueError):  # The codec has no decoder.
            codecs.append(av.Codec(name, "r"))
    return {**_BASE_OPTIONS, "codec_whitelist": ",".join(codec.name for codec in codecs if codec.type == "audio")}


@contextmanager
def open_container(file: BinaryIO, *, full_probe_format: str | None = None) -> Iterator[InputContainer]:
    """Open `file` as a container, positioned at its first packet.

    PyAV returns packets only for the streams that it found on opening. If `full_probe_format` names the file's format,
    one of `HEADERLESS_FORMATS`, the whole file is probed, which also finds streams that start mid-file.
    """
    is_local = isinstance(getattr(file, "name", None), str)
    # FFmpeg probes a WAV for an embedded DTS stream, which takes longer than a short clip's feature extraction.
    options = (
        {**_build_container_options(), "max_probe_packets": "2"}
        if is_local and _is_wav_without_leading_silence(file)
        else _build_container_options()
    )
    if full_probe_format:
        options = options | _FULL_PROBE_OPTIONS | ({"scan_all_pmts": "1"} if full_probe_format == "mpegts" else {})
    buffer_size = 1 << 16 if is_local else 1 << 21  # A large buffer reduces object store requests.
    with av.open(_FileReader(file), "r", container_options=options, buffer_size=buffer_size) as container:
        if full_probe_format and container.streams.audio:
            seek_to_start(container)
        yield container


def seek_to_start(container: InputContainer) -> None:
    """Seek to the first packet of a container whose format is in `HEADERLESS_FORMATS`."""
    container.seek(0, unsupported_byte_offset=container.format.name in MPEG_STREAM_FORMATS)


def _is_wav_without_leading_silence(file: BinaryIO) -> bool:
    """Return whether `file` is a WAV without leading silence, so that its first packets identify its codec."""
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    return head[8:12] == b"WAVE" and any(head[_HEAD_BYTES // 2 :])


def get_file_size(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


def get_format_name(container: InputContainer) -> str:
    """Return the format's first name, such as "mov" for MP4 and "matroska" for WebM."""
    return container.format.name.partition(",")[0]


def get_video_stream(container: InputContainer) -> av.VideoStream | None:
    """Return the first video stream that is not cover art, or None."""
    return next((video for video in container.streams.video if not video.disposition & Disposition.attached_pic), None)


def select_streams(container: InputContainer, indices: Collection[int]) -> None:
    """Make the demuxer skip every stream whose index is not in `indices`."""
    for stream in container.streams:
        stream.discard = Discard.default if stream.index in indices else Discard.all


def iter_readable_packets(container: InputContainer, indices: Collection[int]) -> Iterator[av.Packet[Any]]:
    """Yield the non-empty packets of the streams in `indices`, up to the first demuxing error."""
    select_streams(container, indices)
    # PyAV raises IndexError at the end of the file if streams appeared mid-file.
    with suppress(av.FFmpegError, IndexError):
        yield from (packet for packet in container.demux() if packet.size and packet.stream_index in indices)


class OggStartOffset(NamedTuple):
    """The number of initial packets of an Ogg track whose timestamps are too early, and the error in seconds.

    FFmpeg timestamps the first page of Vorbis or FLAC from zero, and only later pages from the file's timeline. A track
    that starts late, or was recorded mid-broadcast, would appear to have a gap after its first second.
    """

    packet_count: int = 0
    offset_s: float = 0.0

    def correct_timestamps(self, packets: Iterator[av.Packet[Any]]) -> Iterator[av.Packet[Any]]:
        """Yield `packets`, with `offset_s` added to the timestamps of the first `packet_count`."""
        for packet in islice(packets, self.packet_count):
            if packet.pts is not None:
                packet.pts = packet.dts = packet.pts + round(self.offset_s / float(packet.time_base))
            yield packet
        yield from packets


def measure_ogg_start_offset(file: BinaryIO, container: InputContainer, stream: av.stream.Stream) -> OggStartOffset:
    """Return the gap between the first two Ogg pages of `stream`. It is 0 for other formats, video and Opus."""
    codec = stream.codec_context
    if get_format_name(container) != "ogg" or stream.type != "audio" or codec is None or "opus" in codec.name:
        return OggStartOffset()
    # Opening a Vorbis decoder takes as long as decoding seconds of audio, and the demuxer does not need it.
    with av.open(
        _FileReader(file), "r", "ogg", container_options={**_BASE_OPTIONS, "codec_whitelist": "none"}
    ) as reopened:
        for packet_count, (previous, current) in enumerate(
            pairwise(iter_readable_packets(reopened, [stream.index])), start=1
        ):
            if previous.pts is not None and current.pts is not None:
                offset_s = float((current.pts - previous.pts - (previous.duration or 0)) * previous.time_base)
                if offset_s > _MAX_PACKET_DURATION_ERROR_S:
                    return OggStartOffset(packet_count=packet_count, offset_s=offset_s)
            if current.pos != previous.pos:  # A packet's position is that of its page.
                break
    return OggStartOffset()
