"""Convert between a matrix and one Arrow value, in row-major order: float32 as a list, and int8 as binary."""

import numpy as np
import pyarrow as pa

from medspark.core.arrays import Array

FLOAT_LIST_TYPE = pa.list_(pa.field("element", pa.float32()))


def convert_matrix_to_arrow(matrix: Array | None, column_type: pa.DataType = FLOAT_LIST_TYPE) -> pa.Array:
    """Return an array of length 1 that shares the memory of the C-contiguous `matrix`. None gives a null."""
    if matrix is None:
        return pa.nulls(1, column_type)
    if column_type == FLOAT_LIST_TYPE:
        values = pa.Array.from_buffers(pa.float32(), matrix.size, [None, pa.py_buffer(matrix)])
        return pa.ListArray.from_arrays([0, matrix.size], values, FLOAT_LIST_TYPE)
    offsets = np.array([0, matrix.nbytes], np.int32)
    return pa.Array.from_buffers(pa.binary(), 1, [None, pa.py_buffer(offsets), pa.py_buffer(matrix)])


def convert_arrow_to_numpy(value: pa.Scalar) -> Array:
    """Return the elements of `value` as a flat array: float32 for a list, and int8 for binary."""
    return value.values.to_numpy() if value.type == FLOAT_LIST_TYPE else np.frombuffer(value.as_py(), np.int8)
