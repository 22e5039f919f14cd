"""Test the demo with fast training settings."""

import shlex

import numpy as np
import pytest
from support import FAST_TRAINING_SETTINGS

import medspark
from medspark.cli import display
from medspark.commands import synthetic_corpus


def test_demo_beats_chance_and_prints_serve_command(spark, tmp_path):
    result = medspark.demo(tmp_path / "my demo", settings=FAST_TRAINING_SETTINGS, detectors=["mil"])
    measures, workspace = result["detectors"]["mil"], tmp_path / "my demo" / "workspace"
    assert measures["chance_map"] < measures["map"]
    assert max(medspark.videos(workspace)["duration_s"].to_pylist()) > 240
    assert list(display.format_demo_result(result))[-1].endswith(f"medspark serve -w {shlex.quote(str(workspace))}")


@pytest.mark.parametrize("hard", [False, True])
def test_hard_corpus_has_faint_events_and_distractors(monkeypatch, hard):
    """The demo's difficulty is a property of its audio, so it is tested without a model."""
    monkeypatch.setattr(
        synthetic_corpus, "_synthesize_background", lambda rng: np.ones(5 * synthetic_corpus.SAMPLE_RATE_HZ)
    )

    def measure_added_level(seed, event):
        """Return the RMS of the added sounds, relative to the constant background."""
        samples = synthetic_corpus._synthesize_scene(np.random.default_rng(seed), event, hard=hard)
        values, counts = np.unique(samples, return_counts=True)
        added = samples / values[counts.argmax()] - 1
        return added[added != 0].std() if added.any() else 0

    assert (min(measure_added_level(seed, "siren") for seed in range(12)) < 1) == hard
    assert any(measure_added_level(seed, "") for seed in range(12)) == hard
