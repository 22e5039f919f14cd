import csv
import wave

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import extract_features, make_sine_wave, write_media, write_wav

from medspark.audio.container import open_container
from medspark.audio.downmix import to_mono
from medspark.features.layout import SEGMENT_NAMES

PITCH_INDEX, LOUDNESS_INDEX = SEGMENT_NAMES.index("pitch_mean"), SEGMENT_NAMES.index("loudness_mean")


def get_pitches(decoded):
    return decoded.result.segments[:, PITCH_INDEX]


def test_decode_matches_expected_status_and_duration_of_real_files(data):
    statuses = {"audio": {"ok", "silent"}, "no_audio": {"no_audio"}, "empty": {"no_audio"}, "unsupported": {"failed"}}
    with open(data / "media" / "expected.csv") as file:
        for row in csv.DictReader(file):
            decoded = extract_features(data / "media" / "files" / row["path"])
            assert decoded.status in statuses[row["content"]], (row, decoded.reason)
            if row["seconds"]:
                assert decoded.duration_s == pytest.approx(float(row["seconds"]), abs=0.011), row


@given(st.sampled_from(["mono", "stereo", "5.1"]), st.sampled_from(["u8", "s16", "s16p", "s32", "flt", "fltp", "dblp"]))
def test_to_mono_averages_channels_in_every_sample_format(layout, sample_format):
    channels = np.array([make_sine_wave(0.6, 300 + 50 * index) for index in range(av.AudioLayout(layout).nb_channels)])
    frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
    frame.rate = 16_000
    mono, invalid_count = to_mono(*av.AudioResampler(sample_format).resample(frame))
    assert (mono.dtype, invalid_count) == (np.float32, 0)
    np.testing.assert_allclose(mono, channels.mean(axis=0), atol=1e-2 if sample_format == "u8" else 1e-4)


@pytest.mark.parametrize("silence_bytes", [0, 100_000])
def test_open_container_detects_dts_in_wav(data, tmp_path, silence_bytes):
    with av.open(data / "media" / "files" / "sample_with_dts.mkv") as container:
        rate, stream = container.streams.audio[0].codec_context.rate, b"".join(map(bytes, container.demux(audio=0)))
    with wave.open(str(tmp_path / "dts.wav"), "wb") as file:
        file.setparams((2, 2, rate, 0, "NONE", ""))
        file.writeframes(bytes(silence_bytes) + np.frombuffer(stream * 8, ">i2").astype("<i2").tobytes())
    with open(tmp_path / "dts.wav", "rb") as file, open_container(file) as container:
        assert container.streams.audio[0].codec_context.name == "dca"


@pytest.mark.parametrize(("rate", "channel_count"), [(44_100, 1), (16_000, 2), (48_000, 2)])
def test_decode_handles_mid_stream_rate_or_layout_change(tmp_path, rate, channel_count):
    first = write_media(tmp_path / "a.aac", make_sine_wave(3, 300))
    second = write_media(
        tmp_path / "b.aac", np.tile(make_sine_wave(3, 600, rate), (channel_count, 1)), sample_rate=rate
    )
    (tmp_path / "both.aac").write_bytes(first.read_bytes() + second.read_bytes())
    decoded = extract_features(tmp_path / "both.aac")
    assert decoded.status == "ok"
    assert decoded.duration_s == pytest.approx(6, abs=0.3)
    assert get_pitches(decoded)[[2, 9]] == pytest.approx([300, 600], rel=0.02)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "aac", {"options": {"movflags": "faststart"}}),
        ("a.mkv", "aac", {}),
        ("a.mp3", "libmp3lame", {}),
        ("a.flac", "flac", {}),
        ("a.flv", "aac", {}),
        ("a.wav", "pcm_s16le", {}),
        ("a.avi", "libmp3lame", {}),
    ],
)
def test_decode_returns_partial_audio_when_truncated(tmp_path, name, codec, options):
    path = write_media(tmp_path / name, make_sine_wave(10), codec=codec, **options)
    assert extract_features(path).status == "ok"
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    decoded = extract_features(path)
    assert decoded.status == "partial"
    assert 3 < decoded.duration_s < 7
    assert np.median(get_pitches(decoded)) == pytest.approx(440, rel=0.02)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.w64", "pcm_s16le", {}),
        ("a.wav", "pcm_s16le", {"options": {"rf64": "always"}}),
        ("a.aiff", "pcm_s16be", {}),
        ("a.caf", "pcm_s16le", {}),
        ("a.au", "pcm_s16be", {}),
    ],
)
def test_decode_detects_small_truncation_when_header_declares_size(tmp_path, name, codec, options):
    path = write_media(tmp_path / name, make_sine_wave(4), codec=codec, **options)
    assert extract_features(path).status == "ok"
    content = path.read_bytes()
    for duration_s in (2, 3.8):
        path.write_bytes(content[: -round((4 - duration_s) * 32_000)])
        decoded = extract_features(path)
        assert (decoded.status, decoded.reason) == ("partial", f"cut off after {duration_s:.1f} s")


def test_decode_rejects_only_unsupported_low_sample_rate(tmp_path):
    supported = extract_features(write_wav(tmp_path / "a.wav", make_sine_wave(4, 100, sample_rate=500), 500))
    assert (supported.status, supported.duration_s) == ("ok", 4)
    unsupported = extract_features(write_wav(tmp_path / "b.wav", make_sine_wave(4, 2, sample_rate=10), 10))
    assert (unsupported.status, unsupported.reason) == ("failed", "the sample rate of 10 Hz is not supported")


@pytest.mark.parametrize("name", ["a.mkv", "a.flv", "a.mp4"])
def test_decode_is_ok_when_video_is_longer_than_audio(tmp_path, name):
    assert extract_features(write_media(tmp_path / name, make_sine_wave(2), video_duration_s=8)).status == "ok"


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_decode_preserves_timing_after_corrupt_region(tmp_path, name):
    noise = np.random.default_rng(0).normal(0, 0.01, 30 * 16_000)
    path = write_media(tmp_path / name, np.concatenate([make_sine_wave(25, 300), make_sine_wave(5, 600)]) + noise)
    content = bytearray(path.read_bytes())
    start, length = len(content) // 3, len(content) // 10
    content[start : start + length] = np.random.default_rng(1).bytes(length)
    path.write_bytes(content)
    decoded = extract_features(path)
    assert decoded.status == "partial"
    assert decoded.duration_s == pytest.approx(30, abs=0.3)
    assert get_pitches(decoded)[[48, 51]] == pytest.approx([300, 600], rel=0.02)


@given(st.sampled_from(["a.mp4", "a.mkv", "a.aac"]), st.integers(0, 2**32), st.integers(1, 200))
def test_decode_returns_consistent_status_for_random_corruption(tmp_path, name, seed, corrupt_byte_count):
    path = write_media(tmp_path / name, make_sine_wave(1))
    content, rng = np.frombuffer(path.read_bytes(), np.uint8).copy(), np.random.default_rng(seed)
    content[rng.integers(len(content), size=corrupt_byte_count)] = rng.integers(256, size=corrupt_byte_count)
    path.write_bytes(content)
    decoded = extract_features(path)
    assert (decoded.result is not None) == (decoded.status in ("ok", "partial"))
    assert not decoded.is_transient


def test_decode_accepts_non_utf8_tags(tmp_path):
    path = write_media(tmp_path / "a.mkv", make_sine_wave(), tags={"title": "cafXX au lait"})
    path.write_bytes(path.read_bytes().replace(b"cafXX", b"caf\xe9\xff"))
    assert extract_features(path).status == "ok"


def test_decode_accepts_non_utf8_languages(tmp_path):
    path = write_media(tmp_path / "a.mkv", make_sine_wave(), make_sine_wave(frequency_hz=880), codec="pcm_s16le")
    assert path.read_bytes().count(b"\x83und") == 2
    path.write_bytes(path.read_bytes().replace(b"\x83und", b"\x83f\xe9\xff"))
    assert extract_features(path).status == "ok"


def test_downmix_preserves_audio_when_channels_cancel(tmp_path):
    antiphase = extract_features(
        write_media(tmp_path / "a.wav", np.stack([make_sine_wave(), -make_sine_wave()]), codec="pcm_f32le")
    )
    mono = extract_features(write_media(tmp_path / "b.wav", make_sine_wave(), codec="pcm_f32le"))
    assert antiphase.status == "ok"
    np.testing.assert_allclose(antiphase.result.segments, mono.result.segments, atol=1e-4)


@pytest.mark.parametrize(("layout", "channel_count"), [("5.1", 6), ("7.1", 8)])
def test_downmix_preserves_pitch_of_surround_audio(tmp_path, layout, channel_count):
    decoded = extract_features(
        write_media(tmp_path / "a.mp4", np.tile(make_sine_wave(), (channel_count, 1)), layout=layout)
    )
    assert np.median(get_pitches(decoded)) == pytest.approx(440, rel=0.02)


def test_decode_zeroes_and_reports_invalid_samples(tmp_path):
    samples = make_sine_wave()
    samples[[100, 5000, 9000, 9001]] = np.nan, np.inf, -np.inf, 1e30
    decoded = extract_features(write_media(tmp_path / "a.wav", samples, codec="pcm_f32le"))
    assert (decoded.status, decoded.reason) == ("partial", "4 samples were not numbers")
    assert decoded.result.segments[:, LOUDNESS_INDEX] == pytest.approx(10 * np.log10(0.3**2 / 2), abs=0.2)


@pytest.mark.parametrize("sample_count", [2, 100, 1600, 7999])
def test_extract_returns_one_segment_when_clip_is_shorter(tmp_path, sample_count):
    decoded = extract_features(write_wav(tmp_path / "a.wav", make_sine_wave(sample_rate=44_100)[:sample_count], 44_100))
    assert (decoded.status, decoded.result.segments.shape) == ("ok", (1, 291))


@pytest.mark.parametrize("content", [b"", b"no video, only words\n" * 500])
def test_decode_fails_permanently_when_file_is_not_media(tmp_path, content):
    (tmp_path / "a.mp4").write_bytes(content)
    decoded = extract_features(tmp_path / "a.mp4")
    assert (decoded.status, decoded.is_transient) == ("failed", False)
    assert ("not a media file" if content else "empty") in decoded.reason


@pytest.mark.parametrize(
    "text", ["ffconcat version 1.0\nfile real.wav\n", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nreal.wav\n"]
)
def test_decode_rejects_playlists(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    write_wav(tmp_path / "real.wav", make_sine_wave())
    (tmp_path / "list.mp4").write_text(text)
    assert extract_features(tmp_path / "list.mp4").status == "failed"


def test_decode_fails_transiently_when_file_is_missing(tmp_path):
    decoded = extract_features(tmp_path / "absent.mp4")
    assert (decoded.status, decoded.is_transient) == ("failed", True)


def test_decode_selects_default_or_next_non_silent_track(tmp_path):
    after_silence = write_media(
        tmp_path / "a.mkv", make_sine_wave(amplitude=0), make_sine_wave(frequency_hz=300), default=0
    )
    second_is_default = write_media(
        tmp_path / "b.mkv", make_sine_wave(frequency_hz=300), make_sine_wave(frequency_hz=600), default=1
    )
    assert get_pitches(extract_features(after_silence))[1] == pytest.approx(300, rel=0.02)
    assert get_pitches(extract_features(second_is_default))[1] == pytest.approx(600, rel=0.02)


def test_decode_distinguishes_silent_from_no_audio(tmp_path):
    silent = extract_features(write_wav(tmp_path / "a.wav", make_sine_wave(amplitude=0) + 0.01))
    assert (silent.status, silent.duration_s, silent.result) == ("silent", 2, None)
    assert extract_features(write_media(tmp_path / "b.mp4", video_duration_s=1)).status == "no_audio"


@pytest.mark.parametrize("name", ["declared.mp4", "undeclared.aac"])
def test_decode_fails_when_duration_exceeds_max_hours(tmp_path, name):
    decoded = extract_features(write_media(tmp_path / name, make_sine_wave(10)), max_hours=0.001)
    assert (decoded.status, decoded.reason) == ("failed", "longer than the limit of 0.001 hours (index.max_hours)")
