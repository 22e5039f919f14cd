"""Run YAMNet on LiteRT.

Google's graph takes one 0.975 s window per call, and windows 0.5 s apart share half of their frames. The log-mel frames
are therefore computed once here, with the file's window and filters, and LiteRT runs only the convolutions.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import scipy.fft
from ai_edge_litert.interpreter import Interpreter
from numpy.lib.stride_tricks import sliding_window_view

from medspark.core.arrays import Array
from medspark.features.encoders import yamnet
from medspark.features.encoders.spec import EncoderSpec
from medspark.features.encoders.tflite import Graph
from medspark.features.layout import HOP_SAMPLES, SEGMENT_FRAMES, SEGMENT_SAMPLES, WINDOW_SAMPLES

_PATCH_TENSOR, _EMBEDDING_TENSOR = "pre_tower/split", "tower0/network/layer28/reduce_mean"
_PATCH_FRAMES = 96
_FFT_SIZE = 512


class YamnetNetwork:
    """A segment's embedding is that of the window which is centred on it."""

    fingerprint = yamnet.SHA256
    batch_size, window_segments = 1, 16
    margin_samples = ((_PATCH_FRAMES - 1) * HOP_SAMPLES + WINDOW_SAMPLES - SEGMENT_SAMPLES) // 2

    def __init__(self, spec: EncoderSpec, model: bytes) -> None:
        self.spec = spec
        graph = Graph(model)
        self._hann = graph.read_constant("stft/hann_window/sub_2")
        self._filters = np.ascontiguousarray(graph.read_constant("mel_spectrogram").T)
        self._offsets = graph.read_constant("add")
        self._scale, self._zero_point = graph.get_quantisation(_PATCH_TENSOR)
        self._interpreter = Interpreter(
            model_content=graph.extract_subgraph(_PATCH_TENSOR, _EMBEDDING_TENSOR), num_threads=1
        )
        with _suppress_stderr():
            self._interpreter.allocate_tensors()
        self._input = self._interpreter.tensor(self._interpreter.get_input_details()[0]["index"])
        self._output = self._interpreter.tensor(self._interpreter.get_output_details()[0]["index"])

    def embed_batch(self, windows: Array) -> Array:
        return np.stack([self._embed_window(window) for window in windows])

    def _embed_window(self, samples: Array) -> Array:
        """Return int8 (segment_count, 1024)."""
        frames = self._compute_log_mel(samples)
        starts = range(0, len(frames) - _PATCH_FRAMES + 1, SEGMENT_FRAMES)
        embeddings = np.empty((len(starts), yamnet.EMBEDDING_DIM), np.int8)
        for embedding, start in zip(embeddings, starts, strict=True):
            self._input()[0, :, :, 0] = frames[start : start + _PATCH_FRAMES]
            self._interpreter.invoke()
            embedding[:] = self._output().ravel()
        return embeddings

    def _compute_log_mel(self, samples: Array) -> Array:
        """Return the int8 frames (frame_count, 64) that the first convolution takes."""
        frames = sliding_window_view(samples, WINDOW_SAMPLES)[::HOP_SAMPLES]
        padded = np.zeros((len(frames), _FFT_SIZE), np.float32)
        np.multiply(frames, self._hann, out=padded[:, :WINDOW_SAMPLES])
        bands = np.log(np.abs(scipy.fft.rfft(padded)) @ self._filters + self._offsets)
        return (np.rint(bands / self._scale) + self._zero_point).clip(-128, 127).astype(np.int8)


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Discard stderr. LiteRT logs its XNNPACK delegate from native code, and has no setting to disable that."""
    saved_stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), 2)
        yield
    finally:
        os.dup2(saved_stderr, 2)
        os.close(saved_stderr)
