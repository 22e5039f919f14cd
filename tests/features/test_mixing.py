import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_sine_wave

from medspark.audio.track import AudioBlock
from medspark.features.extract import extract_audio_features
from medspark.features.mixing import mix_features
from medspark.features.segment_columns import BAND_MEANS, BAND_VARIANCES, LOUDNESS
from medspark.features.settings import FeatureSettings

NOISE = (np.random.default_rng(0).standard_normal(48_000) * 0.02).astype(np.float32)
BEEPS = make_sine_wave(3, 900, amplitude=0.05) * (np.arange(48_000) % 8000 < 3000) + NOISE[::-1] / 30


def extract_arrays(samples):
    features = extract_audio_features([AudioBlock(samples.astype(np.float32), 16_000)], FeatureSettings())
    return {"segments": features.segments, "frames": features.frames}


@given(st.floats(-10, 20))
def test_mix_features_approximates_features_of_mixed_waveform(gain_db):
    expected = extract_arrays(NOISE + BEEPS * 10 ** (gain_db / 20))
    estimate = mix_features(extract_arrays(NOISE), extract_arrays(BEEPS), gain_db)
    errors = np.abs(estimate["segments"] - expected["segments"])
    assert errors[:, LOUDNESS].max() < 0.3
    assert errors[:, BAND_MEANS].mean() < 0.6
    assert errors[:, BAND_VARIANCES].mean() < 0.3
    assert np.abs(estimate["frames"] - expected["frames"])[:, -1].mean() < 0.3


@pytest.mark.parametrize("gain_db", [-150, 150])
def test_mix_features_returns_louder_signal_when_gain_is_extreme(gain_db):
    signals = [
        extract_arrays(NOISE) | {"embeddings": np.zeros((6, 2))},
        extract_arrays(NOISE[::-1]) | {"embeddings": np.ones((6, 2))},
    ]
    estimate, louder = mix_features(*signals, gain_db), signals[gain_db > 0]
    levels = estimate["segments"][:, BAND_MEANS] - max(gain_db, 0)
    np.testing.assert_allclose(levels, louder["segments"][:, BAND_MEANS], atol=0.01)
    np.testing.assert_allclose(estimate["embeddings"], louder["embeddings"], atol=1e-6)
