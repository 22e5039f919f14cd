"""Seeking yields the same audio as decoding from the start."""

import io
import wave

import av
import numpy as np
import pytest
from support import make_sine_wave, write_wav
from test_timestamp_alignment import (
    SAMPLE_RATE,
    concatenate_files,
    decode_onsets,
    find_onsets,
    run_ffmpeg,
    write_beeps,
    write_multitrack_video,
    write_video,
)

from medspark.audio.decode import decode_audio
from medspark.audio.resample import resample_blocks
from medspark.audio.seeking import SeekRequest
from medspark.audio.spectrogram import IMAGE_HEIGHT, IMAGE_WIDTH, MAX_FREQUENCY_HZ
from medspark.audio.types import ExcerptRange
from medspark.core.location import Location
from medspark.decoding.client import build_preview_in_worker
from medspark.inputs.settings import IndexSettings


def assert_seek_matches_full_decode(path, start_s, *, expect_seek):
    def find_block_onsets(blocks):
        return find_onsets(np.concatenate(list(resample_blocks(blocks, SAMPLE_RATE))))

    full_result = decode_onsets(path)
    seek_result = decode_audio(
        Location.parse(path),
        find_block_onsets,
        max_hours=1,
        seek_request=SeekRequest(target_s=start_s, duration_s=full_result.duration_s),
    )
    expected = [time - start_s for time in full_result.result if time > start_s]
    assert expected
    assert seek_result.result == pytest.approx(expected, abs=0.11)
    # `duration_s` counts only the decoded audio.
    assert (seek_result.duration_s < full_result.duration_s - start_s + 1) == expect_seek


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv", "webm", "ts", "mpg", "flv", "asf", "ogg"])
def test_seek_matches_full_decode_when_audio_starts_late(tmp_path, suffix):
    assert_seek_matches_full_decode(
        write_video(tmp_path / f"a.{suffix}", 30, 2, 24, 27, video_duration_s=36, retime=3), 25.3, expect_seek=True
    )


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.aac", "a.opus", "a.m4a", "a.avi"])
def test_seek_matches_full_decode_for_audio_files(tmp_path, name):
    run_ffmpeg(
        f"-i {write_beeps(tmp_path / 'beeps.wav', 30, 2, 24, 27)} {'-q:a 5' * name.endswith('mp3')} {tmp_path / name}"
    )
    assert_seek_matches_full_decode(tmp_path / name, 23.3, expect_seek=True)


@pytest.mark.parametrize("start_s", [25, 41])
def test_seek_matches_full_decode_within_or_after_gap(tmp_path, start_s):
    path = write_video(
        tmp_path / "a.mkv", 6, 1, 3, 5, video_duration_s=46, retime="38*gte(T,2)", options="-output_ts_offset 4000"
    )
    assert_seek_matches_full_decode(path, start_s - 0.5, expect_seek=True)


def test_seek_decodes_from_start_when_timestamps_reset(tmp_path):
    segments = [write_video(tmp_path / f"{time}.ts", 30, time) for time in (27, 5)]
    assert_seek_matches_full_decode(concatenate_files(tmp_path / "both.ts", *segments), 33, expect_seek=False)


def test_seek_matches_full_decode_for_mixed_microphones(tmp_path):
    path = write_multitrack_video(tmp_path / "a.mov", [1, 2], "-c:a pcm_s16le -af adelay=25000")
    assert_seek_matches_full_decode(path, 24, expect_seek=True)


def test_preview_renders_tone_position_and_encodes_silence(tmp_path):
    path = write_wav(
        tmp_path / "a.wav",
        np.concatenate(
            [make_sine_wave(26, amplitude=0), make_sine_wave(1, frequency_hz=2000), make_sine_wave(9, amplitude=0)]
        ),
    )

    def build_preview(start_s, end_s):
        excerpt_range = ExcerptRange(start_s=start_s, end_s=end_s, duration_s=36)
        return build_preview_in_worker(Location.parse(path), excerpt_range, IndexSettings()).result

    with av.open(io.BytesIO(build_preview(24, 28).png)) as image:
        brightness = next(image.decode(video=0)).to_ndarray(format="rgb24").sum(axis=2)
    row = brightness.sum(axis=1).argmax()
    assert 1 - row / IMAGE_HEIGHT == pytest.approx(np.log1p(2000 / 700) / np.log1p(MAX_FREQUENCY_HZ / 700), abs=0.02)
    assert np.flatnonzero(brightness[row] > 500)[[0, -1]] / IMAGE_WIDTH == pytest.approx([0.5, 0.75], abs=0.01)
    with wave.open(io.BytesIO(build_preview(21, 23).wav)) as silence:
        assert silence.getnframes() == 2 * silence.getframerate()
