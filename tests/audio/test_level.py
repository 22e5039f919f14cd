"""Floating-point audio above full scale is attenuated as a whole, and is never clipped."""

import io
import wave

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from signals import decode_samples, generate_noise
from support import make_sine_wave, write_media

from medspark.audio.clips import cut_clips, encode_wav
from medspark.audio.decode import decode_audio
from medspark.audio.excerpt import build_preview, encode_mp3
from medspark.core.location import Location

SAMPLE_RATE = 16_000


def generate_event():
    """Return 6 s of low-level noise with a tone of amplitude 0.6 from 4 s to 5.5 s."""
    samples = generate_noise(6 * SAMPLE_RATE, 0.002)
    samples[4 * SAMPLE_RATE : 11 * SAMPLE_RATE // 2] += make_sine_wave(1.5, amplitude=0.6)
    return samples


def read_wav(content):
    with wave.open(io.BytesIO(content)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32767


@given(
    output=st.sampled_from(
        [("a.wav", "pcm_f32le"), ("a.caf", "pcm_f32be"), ("a.mkv", "pcm_f64le"), ("a.mov", "pcm_f32be")]
    ),
    exponent=st.sampled_from([2, 3, 8, 15, 23, 31]),
    channel_count=st.sampled_from([1, 2]),
)
def test_overloaded_audio_is_restored_to_full_scale(tmp_path, output, exponent, channel_count):
    expected = generate_event()
    channels = np.tile(expected * 2.0**exponent, (channel_count, 1))
    decoded = decode_samples(write_media(tmp_path / output[0], channels, codec=output[1]))
    assert (decoded.status, decoded.reason) == ("ok", None)
    np.testing.assert_allclose(decoded.result, expected, atol=1e-6)


def test_overloaded_lossy_audio_is_attenuated(tmp_path):
    decoded = decode_samples(write_media(tmp_path / "a.m4a", generate_event() * 8))
    assert decoded.status == "ok"
    assert decoded.result[9 * SAMPLE_RATE // 2 : 5 * SAMPLE_RATE].std() == pytest.approx(0.6 / np.sqrt(2), rel=0.05)


def test_overshoot_under_6_db_is_unchanged(tmp_path):
    expected = generate_event() * 3
    np.testing.assert_array_equal(
        decode_samples(write_media(tmp_path / "a.wav", expected, codec="pcm_f32le")).result, expected
    )


@pytest.mark.parametrize("scale", [1, 32768])
@pytest.mark.parametrize("corruption", ["spike", "random_bytes"])
def test_corrupt_samples_do_not_affect_gain(tmp_path, corruption, scale):
    expected = generate_event()
    samples = expected * scale
    if corruption == "spike":
        samples[500] = 1000 * scale
    else:
        samples[500:1500] = np.frombuffer(np.random.default_rng(0).bytes(4000), np.float32)
    decoded = decode_samples(write_media(tmp_path / "a.wav", samples, codec="pcm_f32le"))
    np.testing.assert_array_equal(decoded.result[1500:], expected[1500:])


@pytest.mark.parametrize("peak", [1.5, 4, 32768])
def test_clips_and_excerpts_are_not_clipped(tmp_path, peak):
    location = Location.parse(write_media(tmp_path / "a.wav", make_sine_wave(1, amplitude=peak), codec="pcm_f32le"))

    def encode_audio(encoder):
        return decode_audio(location, encoder, max_hours=1).result

    clip = read_wav(
        encode_audio(lambda blocks: encode_wav(next(cut_clips(blocks, [(0, 1)], SAMPLE_RATE))[1], SAMPLE_RATE))
    )
    np.testing.assert_allclose(clip, make_sine_wave(1, amplitude=1), atol=1e-3)
    preview = read_wav(encode_audio(lambda blocks: build_preview(blocks, 1)).wav)
    with av.open(io.BytesIO(encode_audio(lambda blocks: encode_mp3(blocks, 1)))) as container:
        excerpt = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    for samples in (preview[2000:-2000], excerpt[2000:-2000]):
        assert np.abs(samples).max() / samples.std() == pytest.approx(np.sqrt(2), abs=0.05)
