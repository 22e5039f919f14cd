"""Spaced microphones are not comb-filtered, and other channels are averaged."""

import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st
from signals import decode_samples, generate_noise
from support import make_sine_wave, write_media


def apply_delay(samples, delay_s, rate):
    """Delay circularly by any fraction of a sample."""
    shift = np.exp(-2j * np.pi * np.fft.rfftfreq(len(samples), 1 / rate) * delay_s)
    return np.fft.irfft(np.fft.rfft(samples) * shift, len(samples))


def measure_ripple_db(samples, reference, rate):
    """Return the largest difference between the two power spectra from 200 Hz to 6 kHz."""
    frequencies, powers = scipy.signal.welch(np.stack([samples, reference]), rate, nperseg=1024)
    return np.abs(10 * np.log10(powers[0] / powers[1]))[(frequencies > 200) & (frequencies < 6000)].max()


@given(
    rate=st.sampled_from([16_000, 44_100, 48_000, 96_000]),
    delay_s=st.sampled_from([0.0001, 0.0005, -0.0005, 0.0013, 0.005]),
    gain=st.sampled_from([1, 0.6, -1]),
    layout=st.sampled_from(["stereo", "quad"]),
)
def test_spaced_microphones_preserve_spectrum(tmp_path, rate, delay_s, gain, layout):
    source = generate_noise(rate)
    channels = [source, gain * apply_delay(source, delay_s, rate)] * (2 if layout == "quad" else 1)
    channels = [channel + generate_noise(rate, 0.01, seed + 1) for seed, channel in enumerate(channels)]
    path = write_media(tmp_path / "a.wav", np.stack(channels), codec="pcm_s16le", sample_rate=rate, layout=layout)
    assert measure_ripple_db(decode_samples(path).result, source, rate) < 1


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "flac"), ("a.mov", "pcm_s16le")])
def test_delayed_event_preserves_spectrum_over_independent_noise(tmp_path, name, codec):
    """The QuickTime file has a mono track for each microphone."""
    rate, event = 48_000, slice(100_000, 140_000)
    source = np.zeros(4 * rate)
    source[event] = generate_noise(40_000)
    channels = np.stack([np.roll(source, 24 * seed) + generate_noise(4 * rate, 0.003, seed + 1) for seed in (0, 1)])
    tracks = channels if name == "a.mov" else [channels]
    samples = decode_samples(write_media(tmp_path / name, *tracks, codec=codec, sample_rate=rate)).result
    assert measure_ripple_db(samples[event], source[event], rate) < 1


def test_event_in_one_spaced_microphone_is_kept(tmp_path):
    channels = np.stack([generate_noise(48_000, 0.01), np.roll(generate_noise(48_000, 0.01), 8)])
    channels[1, 20_000:28_000] += make_sine_wave(0.5)
    samples = decode_samples(write_media(tmp_path / "a.wav", channels, codec="pcm_f32le")).result
    assert samples[21_000:27_000].std() >= 0.99 * make_sine_wave().std() / 2


@pytest.mark.parametrize("channel_relation", ["panned", "independent", "partly_correlated", "out_of_phase_partials"])
def test_coincident_channels_are_averaged(tmp_path, channel_relation):
    left, other = generate_noise(64_000), generate_noise(64_000, seed=1)
    if channel_relation == "out_of_phase_partials":
        chord = make_sine_wave(4, 440) + make_sine_wave(4, 660)
        left, right = chord + 0.1 * left, np.roll(chord, 5) + 0.1 * other
    else:
        right = {"panned": 0.4 * left, "independent": other, "partly_correlated": 0.7 * (left + other)}[
            channel_relation
        ]
    samples = decode_samples(write_media(tmp_path / "a.wav", np.stack([left, right]), codec="pcm_f32le")).result
    np.testing.assert_allclose(samples, (left + right) / 2, atol=1e-7)


def test_surround_mix_with_delayed_channels_is_averaged(tmp_path):
    channels = np.stack([np.roll(generate_noise(16_000), 3 * index) * (index != 3) for index in range(6)])
    samples = decode_samples(write_media(tmp_path / "a.wav", channels, codec="pcm_f32le", layout="5.1")).result
    np.testing.assert_allclose(samples, channels.mean(axis=0), atol=1e-7)


def test_spaced_downmix_is_independent_of_block_size(tmp_path):
    source = generate_noise(200_000) * np.repeat([0.1, 1, 0.02, 0.5], 50_000)
    channels = np.stack([source, np.concatenate([source[:70_000] / 2, source[69_992:-8]])])
    path = write_media(tmp_path / "a.wav", channels, codec="pcm_f32le")
    np.testing.assert_array_equal(*(decode_samples(path, block_windows=window_count).result for window_count in (1, 7)))
