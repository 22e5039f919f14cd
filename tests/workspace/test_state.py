"""Checksums of learned state."""

import numpy as np
import pytest
import safetensors.numpy

from medspark.core.errors import MedsparkError
from medspark.core.location import Location
from medspark.workspace.safetensors_io import decode_state, encode_state, load_state, save_state

ARRAYS = {
    "weights": np.arange(1, 13, dtype=np.float32).reshape(3, 4).T,
    "flags": np.array([True, False]),
    "count": np.array(7),
    "empty": np.zeros((0, 3), np.float16),
}
NOTE = {"left_out": ["a.mp4"], "rows": [[1, None]]}


def assert_state_unchanged(state):
    np.testing.assert_equal(state, (ARRAYS, NOTE))
    assert {name: array.dtype for name, array in state[0].items()} == {
        name: array.dtype for name, array in ARRAYS.items()
    }


def test_state_without_checksum_loads():
    contiguous = {name: array.copy() for name, array in ARRAYS.items()}
    content = safetensors.numpy.save(contiguous, {"note": '{"left_out": ["a.mp4"], "rows": [[1, null]]}'})
    assert_state_unchanged(decode_state(content))


def test_zeroed_bytes_raise_error_with_file_name(tmp_path):
    path = tmp_path / "fit.safetensors"
    save_state(Location.parse(path), ARRAYS, NOTE)
    assert_state_unchanged(load_state(Location.parse(path)))
    path.write_bytes(path.read_bytes()[:-16] + bytes(16))
    with pytest.raises(MedsparkError, match=f"{path} is damaged"):
        load_state(Location.parse(path))


def test_decode_state_detects_all_bit_flips_and_truncations():
    content = encode_state(ARRAYS, NOTE)
    for index in range(len(content)):
        flipped = (content[:index] + bytes([content[index] ^ 1 << bit]) + content[index + 1 :] for bit in range(8))
        for corrupt_content in (content[:index], *flipped):
            with pytest.raises(MedsparkError):
                decode_state(corrupt_content)
