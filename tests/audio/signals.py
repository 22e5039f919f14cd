"""Signals and decoding helpers for the tests that compare samples."""

import numpy as np

from medspark.audio.decode import decode_audio
from medspark.core.location import Location


def generate_noise(sample_count, level=0.1, seed=0):
    return np.random.default_rng(seed).normal(0, level, sample_count).astype(np.float32)


def concatenate_blocks(blocks):
    return np.concatenate([np.empty(0, np.float32), *(block.samples for block in blocks)])


def decode_samples(path, **options):
    """Return the file's DecodeResult, whose result is its mono samples at the source rate."""
    return decode_audio(Location.parse(path), concatenate_blocks, **{"max_hours": 1, **options})
