"""Audio beyond the size that a header declares is decoded, and trailing metadata is not."""

import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from signals import decode_samples, generate_noise
from support import write_media
from test_timestamp_alignment import approx_time, concatenate_files, decode_onsets, run_ffmpeg, write_video

from medspark.audio.seeking import SeekRequest

SAMPLE_RATE = 16_000
SAMPLES = np.round(generate_noise(2 * SAMPLE_RATE) * 32768) / 32768
DATA_SIZE = 2 * len(SAMPLES)
W64_GUID_SUFFIX = bytes.fromhex("f3acd3118cd100c04f8edb8a")
FORMATS = ["wav", "rf64", "w64", "aiff", "caf"]


def write_file(directory, format_name, declared_size=DATA_SIZE, suffix=b""):
    """Write SAMPLES under a header that was last updated after `declared_size` bytes of them, then `suffix`."""
    path = directory / f"a.{'wav' if format_name == 'rf64' else format_name}"
    options = {"rf64": "always"} if format_name == "rf64" else {}
    write_media(path, SAMPLES, codec="pcm_s16be" if format_name in ("aiff", "caf") else "pcm_s16le", options=options)
    content = bytearray(path.read_bytes())
    data_offset = content.index(b"SSND" if format_name == "aiff" else b"data")
    fields = {
        "wav": [("<I", 4, 1), ("<I", data_offset + 4, 1)],
        "rf64": [("<Q", 20, 1), ("<Q", 28, 1), ("<Q", 36, 2)],
        "w64": [("<Q", 16, 1), ("<Q", data_offset + 16, 1)],
        "aiff": [(">I", 4, 1), (">I", data_offset + 4, 1), (">I", content.find(b"COMM") + 10, 2)],
        "caf": [(">Q", data_offset + 4, 1)],
    }
    for field_format, offset, unit_size in fields[format_name]:
        (value,) = struct.unpack_from(field_format, content, offset)
        struct.pack_into(field_format, content, offset, value - (DATA_SIZE - declared_size) // unit_size)
    path.write_bytes(content + suffix)
    return path


def build_suffix(format_name, suffix_kind):
    """Return trailing metadata of `suffix_kind`, encoded for `format_name`."""
    payload = b"INFO" + b"Recorded at the north gate. " * 21
    if suffix_kind in ("chunk", "unknown_chunk"):
        known_id = {"aiff": b"ANNO", "caf": b"free", "w64": b"list"}.get(format_name, b"LIST")
        chunk_id = known_id if suffix_kind == "chunk" else b"zq01"
        if format_name == "w64":
            return chunk_id + W64_GUID_SUFFIX + struct.pack("<Q", len(payload) + 24) + payload
        return chunk_id + struct.pack({"aiff": ">I", "caf": ">Q"}.get(format_name, "<I"), len(payload)) + payload
    tags = {
        "id3v1": b"TAG" + payload[:125],
        "id3v2": b"ID3\3\0\0\0\0\4\x50" + payload,
        "zeros": bytes(5000),
        "none": b"",
    }
    return tags[suffix_kind]


@settings(max_examples=80)
@given(
    format_name=st.sampled_from(FORMATS),
    declared_size=st.just(0) | st.integers(1, DATA_SIZE // 2 - 100).map(lambda sample_count: 2 * sample_count),
    suffix_kind=st.sampled_from(["none", "chunk", "id3v1", "id3v2"]),
)
def test_audio_after_declared_size_is_decoded(tmp_path, format_name, declared_size, suffix_kind):
    decoded = decode_samples(write_file(tmp_path, format_name, declared_size, build_suffix(format_name, suffix_kind)))
    assert (decoded.status, decoded.reason) == ("ok", None)
    np.testing.assert_array_equal(decoded.result, SAMPLES)


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("suffix_kind", ["chunk", "unknown_chunk", "id3v1", "id3v2", "zeros"])
def test_metadata_after_intact_audio_is_not_decoded(tmp_path, format_name, suffix_kind):
    decoded = decode_samples(write_file(tmp_path, format_name, suffix=build_suffix(format_name, suffix_kind)))
    assert (decoded.status, decoded.reason) == ("ok", None)
    np.testing.assert_array_equal(decoded.result, SAMPLES)


def test_empty_wav_with_metadata_has_no_audio(tmp_path):
    path = write_file(tmp_path, "wav", declared_size=0)
    path.write_bytes(path.read_bytes()[:-DATA_SIZE] + build_suffix("wav", "chunk"))
    assert decode_samples(path).status == "no_audio"


def append_4_gib(path, suffix=b""):
    """Extend the audio by 4 GiB, which leaves 32-bit size fields unchanged. The file is sparse, and ends in SAMPLES."""
    content = path.read_bytes()
    with open(path, "r+b") as file:
        file.seek(len(content) - DATA_SIZE + 2**32)
        file.write(content[-DATA_SIZE:] + suffix)
    return path


@pytest.mark.parametrize("suffix_kind", ["none", "unknown_chunk"])
def test_wav_size_is_corrected_when_wrapped_at_4_gib(tmp_path, suffix_kind):
    path = append_4_gib(write_file(tmp_path, "wav"), build_suffix("wav", suffix_kind))
    duration_s = (2**32 + DATA_SIZE) / 2 / SAMPLE_RATE
    decoded = decode_samples(
        path, max_hours=40, seek_request=SeekRequest(target_s=duration_s - 1, duration_s=duration_s)
    )
    np.testing.assert_array_equal(decoded.result, SAMPLES[-SAMPLE_RATE:])


def test_aiff_beyond_4_gib_is_partial(tmp_path):
    path = append_4_gib(write_file(tmp_path, "aiff"))
    seek_request = SeekRequest(target_s=2**31 / SAMPLE_RATE - 5, duration_s=2**31 / SAMPLE_RATE)
    decoded = decode_samples(path, max_hours=40, seek_request=seek_request)
    assert decoded.duration_s == pytest.approx(5.5, abs=0.1)
    assert decoded.reason == f"{path.stat().st_size - 2**32 + 2} bytes after the declared data were not decoded"


def test_concatenated_wavs_are_partial(tmp_path):
    content = write_file(tmp_path, "wav").read_bytes()
    decoded = decode_samples(write_file(tmp_path, "wav", suffix=content))
    assert (decoded.status, decoded.reason) == (
        "partial",
        f"{len(content)} bytes after the declared data were not decoded",
    )


@pytest.mark.parametrize(
    ("video_duration_s", "muxer_options"),
    [
        (12, "-f hls -hls_time 4 -hls_list_size 0 -hls_segment_type fmp4 -hls_segment_filename {directory}/%d.m4s"),
        (0, "-f dash -seg_duration 4 -init_seg_name init.mp4 -media_seg_name $Number$.m4s"),
    ],
)
def test_mp4_fragment_truncation_is_detected_correctly_when_start_is_late(tmp_path, video_duration_s, muxer_options):
    source = write_video(tmp_path / "source.mp4", 12, 1, 6, video_duration_s=video_duration_s, options="-g 10")
    run_ffmpeg(f"-i {source} -c copy {muxer_options.format(directory=tmp_path)} {tmp_path}/playlist")
    segments = sorted(tmp_path.glob("*.m4s"))
    path = concatenate_files(tmp_path / "fragment.mp4", tmp_path / "init.mp4", *segments[1:3])
    decoded = decode_onsets(path)
    assert (decoded.status, decoded.reason) == ("ok", None)
    assert decoded.result == pytest.approx([2], abs=0.25)
    path.write_bytes(path.read_bytes()[: -segments[2].stat().st_size // 2])
    assert decode_onsets(path).reason.startswith("cut off")


def test_mp4_fragment_start_does_not_count_toward_max_hours(tmp_path):
    options = "-output_ts_offset 7200 -avoid_negative_ts disabled -use_editlist 0"
    options += " -movflags frag_keyframe+empty_moov+frag_discont"
    decoded = decode_onsets(write_video(tmp_path / "a.mp4", 3, 1, video_duration_s=0, options=options))
    assert (decoded.status, decoded.result) == ("ok", approx_time([1]))
