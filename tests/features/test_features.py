import librosa
import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.signal
import soxr
from hypothesis import given
from hypothesis import strategies as st
from support import extract_features, make_sine_wave, write_media

from medspark.audio.track import AudioBlock
from medspark.evaluation.metrics import compute_roc_auc
from medspark.features import lpc, music_detection
from medspark.features.extract import extract_audio_features
from medspark.features.layout import SEGMENT_NAMES
from medspark.features.settings import FeatureSettings

RATE = 16_000


def make_noisy_chirp(seconds, rate=RATE):
    time = np.arange(int(seconds * rate)) / rate
    noise = np.random.default_rng(0).standard_normal(len(time))
    sweep = scipy.signal.chirp(time, 100, seconds, 3000)
    return (0.2 * sweep + 0.05 * noise * (1.1 + np.sin(7 * time))).astype(np.float32)


def compute_features(samples, rate=RATE, **settings):
    return extract_audio_features([AudioBlock(samples, rate)], FeatureSettings(**settings))


def select_columns(segments, *names):
    return segments[:, [SEGMENT_NAMES.index(name) for name in names]]


@pytest.fixture(scope="module")
def librosa_frames():
    """Return each descriptor as (value_count, frame_count), for 12 s of audio, which is more than one chunk."""
    samples = make_noisy_chirp(12)
    framing = {"frame_length": 400, "hop_length": 160}
    spectrum = np.abs(librosa.stft(samples, n_fft=512, win_length=400, hop_length=160, window="hamming"))[:, :1200]
    bands = librosa.power_to_db(librosa.feature.melspectrogram(S=spectrum**2, sr=RATE, n_mels=100), top_db=None)
    mfcc = librosa.feature.mfcc(S=bands, n_mfcc=20)
    return {
        "loudness": 20 * np.log10(librosa.feature.rms(y=samples, **framing))[:, :1200],
        "brightness": librosa.feature.spectral_centroid(S=spectrum, sr=RATE),
        "zero_crossing_rate": RATE
        * librosa.feature.zero_crossing_rate(np.pad(samples, 200), center=False, **framing)[:, :1200],
        "flux": librosa.onset.onset_strength(S=bands, center=False)[None],
        "roll_off": librosa.feature.spectral_rolloff(S=spectrum, sr=RATE),
        "mfcc": mfcc[:13],
        "delta": librosa.feature.delta(mfcc[:13], mode="nearest"),
        "delta2": librosa.feature.delta(mfcc[:13], order=2, mode="nearest"),
        "band": bands,
        "all_mfccs": mfcc,
    }


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("loudness", 1e-3),
        ("brightness", 0.1),
        ("zero_crossing_rate", 0.1),
        ("flux", 1e-3),
        ("roll_off", 1),
        ("mfcc", 1e-2),
        ("delta", 1e-3),
        ("delta2", 1e-3),
        ("band", 1e-2),
    ],
)
def test_segment_features_match_librosa(librosa_frames, name, tolerance):
    frames = librosa_frames[name].T.reshape(24, 50, -1)
    names = [name] if frames.shape[2] == 1 else [f"{name}_{i}" for i in range(frames.shape[2])]
    actual = compute_features(make_noisy_chirp(12)).segments
    rows = slice(name == "flux", None)  # librosa's first frame has no flux; medspark's is relative to silence.
    means, variances = (
        select_columns(actual, *(f"{descriptor}_{kind}" for descriptor in names))[rows]
        for kind in ("mean", "log_variance")
    )
    np.testing.assert_allclose(means, frames.mean(axis=1)[rows], atol=tolerance)
    np.testing.assert_allclose(variances, np.log1p(frames.var(axis=1))[rows], atol=1e-2)


def test_frame_features_match_librosa(librosa_frames):
    expected = np.concatenate([librosa_frames["all_mfccs"], librosa_frames["loudness"]]).T
    np.testing.assert_allclose(compute_features(make_noisy_chirp(12)).frames, expected, atol=2e-2)


@given(st.floats(70, 1000))
def test_pitch_matches_librosa_yin(frequency_hz):
    samples = sum(make_sine_wave(1.5, frequency_hz * k, amplitude=0.3 / k) for k in (1, 2, 3))
    pitch, zero_ratio = select_columns(compute_features(samples).segments, "pitch_mean", "zero_ratio")[1]
    assert pitch == pytest.approx(np.median(librosa.yin(samples, fmin=60, fmax=1100, sr=RATE)), rel=0.01)
    assert zero_ratio == 1


def test_zero_ratio_equals_harmonic_frame_fraction():
    noise = np.random.default_rng(0).normal(0, 0.1, RATE).astype(np.float32)
    samples = np.concatenate([noise[:12_000], make_sine_wave(0.75), np.zeros(8000, np.float32)])
    assert select_columns(compute_features(samples).segments, "zero_ratio").ravel() == pytest.approx(
        [0, 0.5, 1, 0], abs=0.07
    )


@given(
    st.sampled_from([8000, 16_000, 44_100]), st.lists(st.floats(0, 1), max_size=12), st.sampled_from(["spread", "all"])
)
def test_features_are_independent_of_block_boundaries(rate, split_fractions, music_segments):
    samples = make_noisy_chirp(11.3, rate)
    blocks = np.split(samples, sorted(int(fraction * len(samples)) for fraction in split_fractions))
    split_features = extract_audio_features(
        [AudioBlock(piece, rate) for piece in blocks], FeatureSettings(music_segments=music_segments)
    )
    for actual, expected in zip(
        split_features, compute_features(samples, rate, music_segments=music_segments), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


def test_features_are_independent_of_decoder_block_size(tmp_path):
    samples = make_noisy_chirp(5, 44_100)
    path = write_media(
        tmp_path / "a.mp4", np.stack([samples, samples * np.linspace(1, -1.2, len(samples))]), sample_rate=44_100
    )
    for small, large in zip(*(extract_features(path, block_windows=size).result for size in (1, 64)), strict=True):
        np.testing.assert_array_equal(small, large)


def test_resampling_matches_soxr():
    samples = make_noisy_chirp(3, 48_000)
    np.testing.assert_allclose(
        compute_features(samples, 48_000).frames,
        compute_features(soxr.resample(samples, 48_000, RATE)).frames,
        atol=0.02,
    )


@given(
    st.integers(1, 20_000),
    st.sampled_from([0, 1e-30, 1e-12, 1e-4, 1, 30_000]),
    st.sampled_from(["noise", "tone", "click", "offset"]),
)
def test_features_are_finite(length, level, kind):
    waveforms = {
        "noise": make_noisy_chirp(2),
        "tone": make_sine_wave(),
        "click": np.arange(length) == length // 2,
        "offset": np.ones(length),
    }
    result = compute_features((waveforms[kind][:length] * level).astype(np.float32), music_segments="all")
    assert np.isfinite(result.segments).all()
    assert np.isfinite(result.frames).all()
    assert len(result.frames) == -(-length // 160)


@pytest.mark.parametrize("samples", [make_noisy_chirp(0.03, 44_100), make_sine_wave(0.03, 440, 44_100)])
def test_lpc_envelope_matches_scipy(samples):
    frame = samples * np.hamming(len(samples))
    lags = scipy.signal.correlate(frame, frame)[len(frame) - 1 :][: lpc.ORDER + 1]
    lags[0] += lpc.NOISE_FLOOR * np.abs(np.fft.rfft(frame, lpc.FFT_SIZE)).max() ** 2
    expected = np.r_[1, -scipy.linalg.solve_toeplitz(lags[:-1], lags[1:])]
    (actual,) = lpc.compute_envelopes(samples, np.hamming(len(samples)).astype(np.float32), 1, slice(None))
    np.testing.assert_allclose(actual, -20 * np.log10(np.abs(np.fft.rfft(expected, lpc.FFT_SIZE))), atol=0.5)


def test_line_fraction_matches_scipy():
    image = np.cumsum(np.random.default_rng(0).normal(size=(19, 60)), axis=0).astype(np.float32)
    edges = scipy.ndimage.sobel(image, axis=1)[1:-1, 1:-1] / 8
    lines = sum(scipy.ndimage.grey_opening(np.maximum(side, 0), (7, 1), mode="constant") for side in (edges, -edges))
    assert music_detection._compute_line_fraction(image) == pytest.approx(
        lines.mean() / (np.abs(edges).mean() + 0.3), rel=1e-4
    )


@pytest.mark.parametrize("music_fraction", [0, 0.2, 0.8, 1])
def test_music_ratio_equals_sustained_note_fraction(music_fraction):
    samples = np.random.default_rng(0).normal(0, 0.003, 100 * RATE).astype(np.float32)  # Exceeds the candidate limit.
    if music_fraction:
        chord = sum(
            make_sine_wave(100 * music_fraction, 220 * k * root, amplitude=0.05)
            for k in range(1, 7)
            for root in (1, 1.26, 1.5)
        )
        samples[: len(chord)] += chord
    assert compute_features(samples, music_segments="all").music_ratio == pytest.approx(music_fraction, abs=0.01)
    assert (compute_features(samples).music_ratio > 0.5) == (music_fraction > 0.5)


def test_music_ratio_separates_real_music_from_speech(data):
    paths = [*sorted((data / "music" / "music").iterdir()), *sorted((data / "music" / "other").glob("speech*"))]
    ratios = np.array([extract_features(path).result.music_ratio for path in paths])
    assert compute_roc_auc(np.array([path.parent.name == "music" for path in paths]), ratios) >= 0.95
