"""Decoded times match those that a player shows. The ffmpeg command writes the files, with beeps at known times."""

import subprocess
from functools import partial

import av
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import extract_features, write_wav

from medspark.audio.decode import decode_audio
from medspark.audio.resample import resample_blocks
from medspark.core.location import Location

SAMPLE_RATE = 8000
CODECS = {
    "mp4": "-c:v libx264 -c:a aac",
    "mov": "-c:v libx264 -c:a alac",
    "mkv": "-c:v libx264 -c:a aac",
    "webm": "-c:v libvpx -c:a libopus",
    "ts": "-c:v libx264 -c:a aac",
    "mpg": "-c:v mpeg2video -c:a mp2",
    "flv": "-c:v libx264 -c:a aac",
    "asf": "-c:v wmv2 -c:a wmav2",
    "ogg": "-c:v libtheora -c:a libvorbis",
}
approx_time = partial(pytest.approx, abs=0.12)  # The alignment tolerance of 0.1 s, plus codec delay.


def run_ffmpeg(arguments):
    return subprocess.run(["ffmpeg", "-v", "error", "-y", *arguments.split()], capture_output=True, check=True).stdout


def write_beeps(path, duration_s, *times, rate=16_000):
    """Write a WAV of low-level noise, with a 0.1 s beep at each of `times`."""
    samples = np.random.default_rng(0).normal(0, 0.002, int(duration_s * rate))
    for time in times:
        samples[int(time * rate) :][: rate // 10] += 0.8 * np.sin(2 * np.pi * 1000 * np.arange(rate // 10) / rate)
    return write_wav(path, samples, rate)


def write_video(path, duration_s, *times, video_duration_s=None, video_start_s=0, retime="0", options=""):
    """Write a video with beeps at `times`, then add `retime`, an FFmpeg expression of T, to its audio timestamps."""
    video_duration_s = duration_s if video_duration_s is None else video_duration_s
    frame_rate = 2 if video_duration_s > 100 else 10
    video_input = f"-itsoffset {video_start_s} -f lavfi -i color=s=32x32:r={frame_rate}:d={video_duration_s}"
    audio_path = write_beeps(path.with_suffix(".wav"), duration_s, *times)
    run_ffmpeg(
        f"-i {audio_path} {video_input if video_duration_s else ''} -af asetnsamples=320,asetpts='PTS+({retime})/TB' "
        f"-vsync passthrough {CODECS[path.suffix[1:]]} -threads 1 {options} {path}"
    )
    return path


def concatenate_files(path, *segments):
    path.write_bytes(b"".join(segment.read_bytes() for segment in segments))
    return path


def find_onsets(samples):
    loud_times = np.flatnonzero(np.abs(samples) > 0.06) / SAMPLE_RATE
    return list(loud_times[np.diff(loud_times, prepend=-1) > 0.3])


def decode_onsets(path):
    """Return the file's DecodeResult, whose result is the onset times of its beeps."""

    def find_block_onsets(blocks):
        return find_onsets(np.concatenate([np.empty(0, np.float32), *resample_blocks(blocks, SAMPLE_RATE)]))

    return decode_audio(Location.parse(path), find_block_onsets, max_hours=1)


def decode_onsets_with_ffmpeg(path):
    samples = run_ffmpeg(f"-i {path} -vn -af aresample=async=1:first_pts=0 -ac 1 -ar {SAMPLE_RATE} -f f32le -")
    return find_onsets(np.frombuffer(samples, np.float32))


def remux_file(source, path, modify_packet):
    """Copy `source`. `modify_packet(index, packet)` may alter each audio packet, or return False to drop it."""
    with av.open(source) as original, av.open(path, "w") as copy:
        streams = [copy.add_stream_from_template(stream) for stream in original.streams]
        packet_index = 0
        for packet in original.demux():
            is_audio = packet.stream.type == "audio"
            packet_index += is_audio
            if packet.size and not (is_audio and modify_packet(packet_index, packet) is False):
                packet.stream = streams[packet.stream_index]
                copy.mux(packet)
    return path


@pytest.mark.parametrize(("suffix", "delay"), [*((suffix, 0.3) for suffix in CODECS), ("mkv", 3), ("mkv", 5)])
def test_alignment_pads_audio_that_starts_after_video(tmp_path, suffix, delay):
    decoded = decode_onsets(write_video(tmp_path / f"a.{suffix}", 2, 1, video_duration_s=delay + 4, retime=delay))
    assert (decoded.status, decoded.result) == ("ok", approx_time([delay + 1]))


def test_alignment_keeps_audio_end_when_start_is_late(tmp_path):
    decoded = decode_onsets(write_video(tmp_path / "a.mov", 2, 1.88, video_duration_s=4, retime=0.2))
    assert (decoded.duration_s, decoded.result) == (pytest.approx(2.2, abs=0.01), approx_time([2.08]))


@settings(max_examples=16)
@given(
    suffix=st.sampled_from(sorted(CODECS.keys() - {"ogg"})),  # An Ogg page cannot represent a gap.
    delay=st.sampled_from([-2, -0.3, 0, 0.3, 0.45, 4]),
    gaps=st.lists(st.sampled_from([0.06, 0.08, 0.25, 3]), min_size=3, max_size=3),
    start_timestamp_s=st.sampled_from([0, 7, 4000]),
)
@example(suffix="mkv", delay=4, gaps=[0.08, 0.08, 0.08], start_timestamp_s=4000)
def test_alignment_preserves_offsets_and_gaps(tmp_path, suffix, delay, gaps, start_timestamp_s):
    retime = f"{max(delay, 0)}" + "".join(f"+{gap}*gte(T,{second + 1})" for second, gap in enumerate(gaps))
    times = np.arange(4) + 0.5
    # MP4 and ASF treat an offset as leading silence, and the other containers as the initial timestamp.
    options = "" if suffix in ("mp4", "mov", "asf") else f"-output_ts_offset {start_timestamp_s}"
    # An MPEG-PS packet holds several frames under one timestamp, unless it is small.
    options += {"mpg": " -packetsize 256", "ts": " -pes_payload_size 0"}.get(suffix, "")
    path = write_video(
        tmp_path / f"a.{suffix}",
        4,
        *times,
        video_duration_s=18,
        video_start_s=max(-delay, 0),
        retime=retime,
        options=options,
    )
    assert decode_onsets(path).result == pytest.approx(times + max(delay, 0) + np.cumsum([0, *gaps]), abs=0.17)
    # In those formats, ffmpeg's timeline starts at the first stream that it writes.
    if suffix not in ("ts", "mpg") or delay <= 0:
        assert decode_onsets(path).result == pytest.approx(decode_onsets_with_ffmpeg(path), abs=0.11)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_alignment_drops_overlaps_between_concatenated_segments(tmp_path, suffix):
    run_ffmpeg(f"-i {write_beeps(tmp_path / 'piece.wav', 2, 1, rate=44_100)} {tmp_path}/piece.m4a")
    (tmp_path / "list.txt").write_text("file piece.m4a\n" * 250)
    path = tmp_path / f"a.{suffix}"
    run_ffmpeg(f"-f concat -i {tmp_path}/list.txt -c copy {path}")
    decoded, expected = decode_onsets(path), decode_onsets_with_ffmpeg(path)
    assert len(expected) == 250
    assert (decoded.status, decoded.result) == ("ok", approx_time(expected))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "flv", "webm"])
def test_alignment_pads_lost_packets(tmp_path, suffix):
    intact_path = write_video(tmp_path / f"whole.{suffix}", 12, 11)
    decoded = decode_onsets(
        remux_file(
            intact_path, tmp_path / f"a.{suffix}", lambda packet_index, _: packet_index % 10 != 5 or packet_index > 150
        )
    )
    assert (decoded.status, decoded.result) == ("partial", approx_time([11]))
    assert "of sound are missing" in decoded.reason


@pytest.mark.parametrize(
    ("suffix", "video_duration_s", "options"),
    [("mp4", 0, ""), ("mkv", 704, ""), ("webm", 0, "-live 1"), ("ts", 704, ""), ("mpg", 704, ""), ("flv", 704, "")],
)
def test_alignment_preserves_long_gap(tmp_path, suffix, video_duration_s, options):
    path = write_video(
        tmp_path / f"a.{suffix}", 4, 1, 3, video_duration_s=video_duration_s, retime="700*gte(T,2)", options=options
    )
    decoded = decode_onsets(path)
    assert (decoded.status, decoded.result) == ("partial", approx_time([1, 703]))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "mpg", "flv", "asf", "ogg"])
def test_alignment_preserves_very_late_start(tmp_path, suffix):
    decoded = decode_onsets(write_video(tmp_path / f"a.{suffix}", 2, 1, video_duration_s=704, retime=700))
    assert (decoded.status, decoded.result) == ("ok", approx_time([701]))


@pytest.mark.parametrize("codec", ["libvorbis", "flac", "libopus", "libspeex"])
@pytest.mark.parametrize("video_duration_s", [0, 4])
def test_ogg_starts_at_zero_when_recorded_mid_broadcast(tmp_path, codec, video_duration_s):
    options = f"-c:a {codec} -output_ts_offset 4000"
    decoded = decode_onsets(
        write_video(tmp_path / "a.ogg", 4, 0.5, 2.5, video_duration_s=video_duration_s, options=options)
    )
    assert (decoded.status, decoded.duration_s, decoded.result) == ("ok", approx_time(4), approx_time([0.5, 2.5]))


def shift_mpeg_timestamp(path, packet_index, offset_s):
    """Add `offset_s` to the timestamp of one audio packet, by rewriting its PES header."""
    content = bytearray(path.read_bytes())
    offset = [i for i in range(len(content)) if content.startswith(b"\0\0\1\xc0", i)][packet_index] + 9
    field = int.from_bytes(content[offset : offset + 5], "big")
    ticks = (field >> 33 & 7) << 30 | (field >> 17 & 0x7FFF) << 15 | field >> 1 & 0x7FFF
    ticks = (ticks + 90_000 * offset_s) % 2**33
    field = 0x21_0001_0001 | (ticks >> 30) << 33 | (ticks >> 15 & 0x7FFF) << 17 | (ticks & 0x7FFF) << 1
    content[offset : offset + 5] = field.to_bytes(5, "big")
    path.write_bytes(content)


@pytest.mark.parametrize("video_duration_s", [0, 6])
@pytest.mark.parametrize("packet_index", [5, -1])
def test_alignment_ignores_corrupt_mpegts_timestamp(tmp_path, video_duration_s, packet_index):
    intact_path = write_video(tmp_path / "whole.ts", 6, 1, 5, video_duration_s=video_duration_s)
    for offset_s in (40, 300, 30_000):
        path = concatenate_files(tmp_path / "a.ts", intact_path)
        shift_mpeg_timestamp(path, packet_index, offset_s)
        decoded = decode_onsets(path)
        assert (decoded.status, decoded.duration_s, decoded.result) == ("ok", approx_time(6), approx_time([1, 5]))


def test_alignment_ignores_corrupt_timestamp_when_header_duration_includes_it(tmp_path):
    def shift_timestamp(packet_index, packet):
        packet.pts += 500_000 * (packet_index == 40)

    decoded = decode_onsets(
        remux_file(write_video(tmp_path / "whole.mkv", 6, 1, 5), tmp_path / "a.mkv", shift_timestamp)
    )
    assert (decoded.status, decoded.duration_s, decoded.result) == ("ok", approx_time(6), approx_time([1, 5]))


@pytest.mark.parametrize("suffix", ["ts", "mpg"])
@pytest.mark.parametrize(("first_start", "second_start"), [(10, 10), (5000, 10), (10, 20_000), (95_440, 95_444)])
def test_alignment_adds_no_gap_when_timestamps_reset_or_wrap(tmp_path, suffix, first_start, second_start):
    """The 33-bit clock wraps at 95,443.7 s. The audio of each segment starts after its video."""
    first = write_video(
        tmp_path / f"a.{suffix}", 3.5, 1, video_duration_s=4, retime=0.3, options=f"-output_ts_offset {first_start}"
    )
    second = write_video(
        tmp_path / f"b.{suffix}", 2, 1, video_duration_s=4, retime=1.5, options=f"-output_ts_offset {second_start}"
    )
    path = concatenate_files(tmp_path / f"both.{suffix}", first, second)
    assert decode_onsets(path).result == approx_time([1.3, 6.5])


@pytest.mark.parametrize(
    ("options", "third_options"),
    [
        ("-streamid 0:0x100 -streamid 1:0x150 -output_ts_offset 16", None),
        ("-mpegts_start_pid 0x300 -mpegts_pmt_start_pid 0x1100 -mpegts_service_id 2 -c:a ac3 -ar 48000", None),
        ("-streamid 0:0x100 -streamid 1:0x150 -output_ts_offset 16 -c:a mp2", "-output_ts_offset 24"),
    ],
)
def test_track_selection_follows_pid_change(tmp_path, options, third_options):
    segments = [
        write_video(tmp_path / "a.ts", 8, 1, options="-output_ts_offset 8"),
        write_video(tmp_path / "b.ts", 8, 2, options=options),
    ]
    if third_options:
        segments.append(write_video(tmp_path / "c.ts", 8, 3, options=third_options))
    decoded = decode_onsets(concatenate_files(tmp_path / "all.ts", *segments))
    assert (decoded.status, decoded.result) == ("ok", pytest.approx([1, 10, 19][: len(segments)], abs=0.2))


def write_multitrack_video(path, times, options):
    """Write a video with one mono track for each of `times`, which has a single beep at that time."""
    inputs = "".join(f" -i {write_beeps(path.with_name(f'{time}.wav'), 5, time, rate=48_000)}" for time in times)
    maps = "".join(f" -map {input_index}" for input_index in range(len(times) + 1))
    run_ffmpeg(f"-f lavfi -i color=s=32x32:r=25:d=5{inputs}{maps} -c:v mpeg2video {options} {path}")
    return path


def test_track_selection_keeps_language_when_pids_change(tmp_path):
    first = write_multitrack_video(
        tmp_path / "a.ts", [1, 2], "-metadata:s:a:0 language=eng -metadata:s:a:1 language=fra"
    )
    options = "-metadata:s:a:0 language=fra -metadata:s:a:1 language=eng -streamid 1:0x150 -streamid 2:0x151"
    second = write_multitrack_video(tmp_path / "b.ts", [3, 4], options)
    assert decode_onsets(concatenate_files(tmp_path / "both.ts", first, second)).result == approx_time([1, 9])


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("a.mxf", "-c:a pcm_s24le", [1, 2, 3, 4]),
        ("a.mov", "-c:a pcm_s16le", [1, 2, 3, 4]),
        ("a.mov", "-c:a aac -ar:a:1 16000", [1, 2, 3, 4]),
        ("a.mov", "-c:a pcm_s16le -filter:a:2 asetpts=PTS+20/TB", [1, 2, 4, 23]),
        ("a.mov", "-c:a pcm_s16le -metadata:s:a language=eng -metadata:s:a:1 language=fra", [1, 3, 4]),
    ],
)
def test_track_selection_mixes_microphones_of_one_language(tmp_path, name, options, expected):
    decoded = decode_onsets(write_multitrack_video(tmp_path / name, [1, 2, 3, 4], options))
    assert (decoded.status, decoded.result) == ("ok", approx_time(expected))


@pytest.mark.parametrize(("suffix", "header_bytes"), [("ts", 0), ("flv", 13)])
def test_decode_finds_audio_beyond_default_probe_size(tmp_path, suffix, header_bytes):
    """To find the streams, FFmpeg reads the first 5 MB and the end."""
    video_input = "-f lavfi -i nullsrc=s=320x240:r=5:d=30,noise=alls=100:allf=t -c:v libx264 -preset ultrafast -qp 10"
    video_only = run_ffmpeg(f"{video_input} -f {'mpegts' if suffix == 'ts' else suffix} -")
    assert len(video_only) > 6e6
    middle = write_video(tmp_path / f"middle.{suffix}", 2, 1, options="-output_ts_offset 30").read_bytes()
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(video_only + middle[header_bytes:] + video_only[header_bytes:])
    decoded = decode_onsets(path)
    assert (decoded.status, decoded.result) == ("ok", pytest.approx([31], abs=0.3))


@pytest.mark.parametrize(("suffix", "options"), [("asf", ""), ("mp4", "-movflags faststart")])
def test_truncation_detection_is_correct_when_start_is_late(tmp_path, suffix, options):
    path = write_video(tmp_path / f"a.{suffix}", 8, 1, video_duration_s=13, retime=4, options=options)
    assert decode_onsets(path).status == "ok"
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 8 // 10])
    decoded = decode_onsets(path)
    assert (decoded.status, decoded.result) == ("partial", approx_time([5]))
    assert decoded.reason.startswith("cut off")


def test_alignment_ignores_jitter_after_codec_delay(tmp_path):
    """FFmpeg's WMA starts 93 ms late, and rounds its timestamps to milliseconds."""
    source = "sine=440:duration=5,asetnsamples=2048,asetpts=PTS+gte(N\\,9000)*lt(N\\,11000)*0.012/TB"
    subprocess.run(["ffmpeg", "-v", "error", "-f", "lavfi", "-i", source, tmp_path / "a.wma"], check=True)
    decoded = extract_features(tmp_path / "a.wma")
    assert (decoded.status, decoded.reason) == ("ok", None)
