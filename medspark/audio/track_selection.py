"""Group a file's audio streams into those to mix, those that continue each other, and alternatives."""

from collections import defaultdict
from collections.abc import Sequence

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from medspark.audio.container import get_format_name, iter_readable_packets, seek_to_start

_SECONDARY_DISPOSITIONS = (
    Disposition.dub
    | Disposition.comment
    | Disposition.karaoke
    | Disposition.hearing_impaired
    | Disposition.visual_impaired
    | Disposition.descriptions
)
_MAX_CONTINUOUS_JUMP_S = 1.0  # A larger timestamp jump starts a new byte range of the stream.


def group_audio_streams(container: InputContainer) -> list[list[av.AudioStream]]:
    """Return the alternative track groups, the default first. A group is one track, or several microphones to mix."""
    groups: list[list[av.AudioStream]] = []
    for stream in sorted(container.streams.audio, key=lambda stream: not stream.disposition & Disposition.default):
        for group in groups:
            if (
                _is_microphone(container, stream)
                and _is_microphone(container, group[0])
                and _get_language(stream) in (None, _get_language(group[0]))
            ):
                group.append(stream)
                break
        else:
            groups.append([stream])
    return groups


def _is_microphone(container: InputContainer, stream: av.AudioStream) -> bool:
    """Return whether `stream` is a mono track of a production file: MXF, QuickTime, or PCM in any other format."""
    codec = stream.codec_context
    if codec is None or codec.channels != 1 or stream.disposition & _SECONDARY_DISPOSITIONS:
        return False
    is_quicktime = get_format_name(container) == "mov" and container.metadata.get("major_brand", "qt").strip() == "qt"
    return is_quicktime or get_format_name(container) == "mxf" or codec.name.startswith("pcm_")


def _get_language(stream: av.AudioStream) -> str | None:
    return None if stream.language in ("", "und") else stream.language


def find_continuation_streams(container: InputContainer, first_stream: av.AudioStream) -> list[av.AudioStream]:
    """Return `first_stream` and the MPEG streams that carry the audio during its gaps, as after a PID change.

    A stream that is concurrent with a selected one is an alternative track, and is excluded. This reads `container` to
    its end, and then seeks to its start.
    """
    other_streams = [
        stream for stream in container.streams.audio if stream is not first_stream and stream.codec_context is not None
    ]
    if not other_streams:
        return [first_stream]
    byte_ranges = _find_byte_ranges(container, [first_stream, *other_streams])
    seek_to_start(container)
    selected_streams = [first_stream]
    for stream in sorted(other_streams, key=lambda stream: _get_language(stream) != _get_language(first_stream)):
        selected_ranges = np.array(
            [byte_range for selected in selected_streams for byte_range in byte_ranges[selected.index]]
        ).reshape(-1, 2)
        overlap_bytes = sum(
            np.clip(np.minimum(end, selected_ranges[:, 1]) - np.maximum(start, selected_ranges[:, 0]), 0, None).sum()
            for start, end in byte_ranges[stream.index]
        )
        min_total_bytes = min(
            sum(end - start for start, end in byte_ranges[stream.index]), np.diff(selected_ranges).sum() or np.inf
        )
        if overlap_bytes < min_total_bytes / 2:
            selected_streams.append(stream)
    return selected_streams


def _find_byte_ranges(container: InputContainer, streams: Sequence[av.AudioStream]) -> dict[int, list[list[int]]]:
    """Return the [start, end] byte ranges in which each stream has continuous timestamps, by stream index."""
    byte_ranges: dict[int, list[list[int]]] = defaultdict(list)
    previous_end_s: dict[int, float] = defaultdict(lambda: -np.inf)
    for packet in iter_readable_packets(container, {stream.index for stream in streams}):
        if packet.pts is None or packet.pos is None:
            continue
        index, timestamp_s = packet.stream_index, float(packet.pts * packet.time_base)
        if abs(timestamp_s - previous_end_s[index]) > _MAX_CONTINUOUS_JUMP_S:
            byte_ranges[index].append([packet.pos, packet.pos])
        byte_ranges[index][-1][1] = packet.pos + packet.size
        previous_end_s[index] = timestamp_s + float((packet.duration or 0) * packet.time_base)
    return byte_ranges
