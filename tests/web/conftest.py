import shutil

import numpy as np
import pytest
from served import MARKUP, run_server
from support import make_sine_wave, write_wav

import medspark


@pytest.fixture(scope="session")
def extras(tmp_path_factory):
    """Extra files: one with markup in its name, one that is deleted later, and 100 s of silence with three beeps."""
    directory = tmp_path_factory.mktemp("extras")
    write_wav(directory / f"{MARKUP}.wav", make_sine_wave(4, frequency_hz=3000))
    write_wav(directory / "gone.wav", make_sine_wave(4, frequency_hz=5000))
    samples = np.zeros(100 * 16_000)
    for start_s in (10, 50, 90):
        samples[start_s * 16_000 :][: 4 * 16_000] += make_sine_wave(4, frequency_hz=1500)
    write_wav(directory / "long.wav", samples)
    return directory


@pytest.fixture(scope="session")
def shared_workspace(indexed, extras, tmp_path_factory):
    """Shared between tests, so each test must search by a different moment."""
    workspace = shutil.copytree(indexed, tmp_path_factory.mktemp("served") / "my ws")
    medspark.index(extras, workspace)
    (extras / "gone.wav").unlink()
    return workspace


@pytest.fixture(scope="session")
def server(shared_workspace):
    with run_server(shared_workspace) as running_server:
        yield running_server


@pytest.fixture(scope="session")
def sirens(corpus):
    return sorted(corpus[0].glob("siren-*"))
