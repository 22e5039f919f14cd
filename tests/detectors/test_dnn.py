import numpy as np
import pytest
import scipy.fft
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ListDataset, make_targets

from medspark.detectors import registry
from medspark.detectors.dnn.context import compute_context_vectors, select_centre_frames
from medspark.detectors.dnn.rbm import Rbm
from medspark.detectors.protocol import pack_examples
from medspark.ml.folds import build_validation_mask
from medspark.ml.layers import Layer, LayerStack, build_dense_layers, export_layers, make_generator
from medspark.ml.numpy_inference import compute_logits
from medspark.ml.partitioned_dataset import ProcessGroup
from medspark.ml.shard_loader import ShardLoader
from medspark.workspace.index_table import VideoFeatures

FRONT_END = {"normaliser.mean": np.zeros(14, np.float32), "normaliser.scale": np.ones(14, np.float32)}


@given(st.integers(1, 300), st.integers(1, 150))
def test_context_vectors_match_dct_of_49_frames(length, centre_count):
    frames = np.random.default_rng(length).standard_normal((length, 14), np.float32)
    centres = select_centre_frames(np.ones(length, bool), centre_count)
    assert len(set(centres)) == min(length, centre_count)
    assert np.ptp(np.diff(centres)) <= 1 if len(centres) > 1 else centres[0] == length // 2
    padded = np.pad(frames, ((24, 24), (0, 0)), mode="edge")
    expected = [scipy.fft.dct(padded[centre : centre + 49], axis=0, norm="ortho")[:33].ravel() for centre in centres]
    np.testing.assert_allclose(compute_context_vectors(frames, centres, 0, length - 1), expected, atol=1e-4)


def test_batched_networks_are_independent_and_match_numpy_inference():
    networks = LayerStack(build_dense_layers(3, (6, 5, 4, 2), make_generator(0, "n")))
    inputs = torch.randn(7, 6, generator=make_generator(0, "x"))
    outputs = networks(inputs.expand(3, 7, 6))
    np.testing.assert_allclose(
        compute_logits(export_layers(networks.layers), inputs.numpy()), outputs.detach(), atol=1e-5
    )
    outputs[1].sum().backward()
    for parameter in networks.parameters():
        assert parameter.grad.flatten(1).any(dim=1).tolist() == [False, True, False]


@pytest.mark.parametrize("gaussian", [True, False])
def test_rbm_gradient_matches_contrastive_divergence(gaussian):
    generator = make_generator(0, "rbm")
    layer = Layer(1, 5, 3, generator)
    visible, uniform = torch.rand(1, 9, 5, generator=generator), torch.rand(1, 9, 3, generator=generator)
    Rbm(layer, gaussian=gaussian)(visible, uniform).sum().backward()
    v0, weight = visible[0], layer.weight[0].detach()
    h0 = torch.sigmoid(v0 @ weight)
    v1 = (uniform[0] < h0).float() @ weight.T
    v1 = v1 if gaussian else torch.sigmoid(v1)
    torch.testing.assert_close(-layer.weight.grad[0], v0.T @ h0 - v1.T @ torch.sigmoid(v1 @ weight))


@pytest.mark.parametrize(
    "settings",
    [
        {"networks": "per_event"},
        {"networks": "per_event", "rbm_epochs": 1, "patience": 2},
        {"frames": 0},
        {"frames": 0, "memory_mb": 0.05, "patience": 2},
    ],
    ids=["per event", "pre-trained", "dense", "dense and streamed"],
)
def test_dnn_learns_synthetic_events_under_each_protocol(settings):
    rng = np.random.default_rng(0)
    events = ["a", "b", "", ""] * 12
    shifts = {event: rng.normal(size=21) for event in ("a", "b", "")}
    detector = registry.build_detector("dnn", {"layers": [16, 16], "epochs": 6, "batch": 64, **settings}, 0)
    videos = (
        VideoFeatures("v", {"frames": (shifts[e] + rng.normal(size=(60, 21))).astype(np.float32)}) for e in events
    )
    encoded = list(enumerate(detector.encode(FRONT_END, video) for video in videos))
    blocks = ListDataset([pack_examples(encoded[start : start + 8]) for start in range(0, 40, 8)])
    (model,) = detector.fit(blocks, [make_targets(events[:40])])
    scores = np.array([detector.score(model, rows).scores for _, rows in encoded[40:]])
    np.testing.assert_array_equal(scores > 0.5, make_targets(events[40:]).label_matrix > 0)


def test_shard_loader_bounds_buffer_size_and_yields_each_block_once():
    shard = [lambda index=index: {"rows": np.full(2**17, index, float)} for index in range(10)]  # a megabyte each
    loader = ShardLoader(shard, ProcessGroup(), lambda blocks: [block["rows"][0] for block in blocks], 2.5, 0)
    first_epoch, second_epoch = list(loader.iter_buffers(0)), list(loader.iter_buffers(1))
    assert max(map(len, first_epoch)) == 3
    assert sorted(np.concatenate(first_epoch)) == list(range(10))
    assert first_epoch != second_epoch


def test_validation_mask_selects_whole_groups_and_keeps_last_positive():
    is_held_out = build_validation_mask(make_targets(["a", "a", "", ""] * 16, [index // 2 for index in range(64)]), 0)
    assert is_held_out.sum() == 8
    assert (is_held_out[::2] == is_held_out[1::2]).all()
    # Eight rare events have one positive each, so every fold has one, including the held-out fold.
    targets = make_targets(["common"] * 16 + list("abcdefgh") + [""] * 16)
    assert (targets.label_matrix[~build_validation_mask(targets, 0)] > 0).any(axis=0).all()


def test_encode_skips_quiet_frames():
    frames = np.zeros((500, 21), np.float32)
    frames[:, 0], frames[:, -1] = np.arange(500), np.where(np.arange(500) // 50 == 4, -20, -100)
    front_end = {"normaliser.mean": np.float32(0), "normaliser.scale": np.float32(1)}
    for quiet_db, span in ((6, (200, 249)), (0, (7, 492))):
        rows = registry.build_detector("dnn", {"quiet_db": quiet_db}, 0).encode(
            front_end, VideoFeatures("v", {"frames": frames})
        )
        assert (len(rows), *rows[[0, -1], 0] / 7) == pytest.approx((100, *span), abs=1)
