"""Test the training loop against a standard PyTorch loop, across ranks, and across a restart."""

import shutil

import numpy as np
import pytest
import torch
from support import FAST_TRAINING_SETTINGS, ListDataset

import medspark
from medspark.core.hashing import make_row_keys
from medspark.core.location import Location
from medspark.detectors.bow.sdae import train_sdae
from medspark.detectors.bow.settings import SdaeSettings
from medspark.ml.layers import make_generator
from medspark.ml.numpy_inference import compute_logits, sigmoid
from medspark.ml.partitioned_dataset import ProcessGroup
from medspark.ml.sampling import build_point_block
from medspark.ml.settings import OptimiserSettings, TrainingSettings
from medspark.ml.training_loop import Chunk, train_module
from medspark.spark.cluster import Cluster
from medspark.workspace.safetensors_io import load_state

X = torch.randn(200, 5, generator=make_generator(0, "x"))
Y = X @ torch.arange(5.0)[:, None]


def assert_same_weights(actual, expected):
    """One step moves a weight by 3e-3. Adam amplifies rounding errors where the gradient is nearly zero."""
    differences = np.abs(actual - expected)
    assert differences.mean() < 1e-6
    assert differences.max() < 5e-4


def make_linear_layer():
    layer = torch.nn.Linear(5, 1)
    torch.nn.init.zeros_(layer.bias)
    torch.nn.init.xavier_uniform_(layer.weight, generator=make_generator(0, "line"))
    return layer


def fit_linear_layer(settings, group=None, held_out=None, on_step=lambda indices: None):
    layer = make_linear_layer()

    def compute_loss(indices, keys):
        on_step(indices)
        return ((layer(X[indices]) - Y[indices]) ** 2).sum()

    held_out_chunks = [] if held_out is None else [Chunk(make_row_keys(1, 1), lambda indices, keys: held_out(layer))]
    epoch_count = train_module(
        "line",
        layer,
        lambda epoch: [Chunk(make_row_keys(0, 200), compute_loss)],
        lambda: held_out_chunks,
        settings,
        group or ProcessGroup(),
        0,
        progress_description="Fitting a line",
    )
    return layer.weight.detach().clone(), epoch_count


def test_train_module_matches_adamw_and_uses_each_example_once_per_epoch():
    batches = []
    actual, _ = fit_linear_layer(
        OptimiserSettings(epochs=2, batch=50, rate=0.1, rate_decay=10, weight_decay=0.1), on_step=batches.append
    )
    assert len(batches) == 8
    assert sorted(np.concatenate(batches[:4])) == sorted(np.concatenate(batches[4:])) == list(range(200))
    assert set(batches[0]) != set(batches[4])
    layer = make_linear_layer()
    optimiser = torch.optim.AdamW(layer.parameters(), weight_decay=0.1)
    for step, indices in enumerate(batches):
        optimiser.param_groups[0]["lr"] = 0.1 / (1 + step / 10)
        optimiser.zero_grad()
        ((layer(X[indices]) - Y[indices]) ** 2).mean().backward()
        optimiser.step()
    torch.testing.assert_close(actual, layer.weight.detach())


def test_train_module_stops_early_and_restores_best_epoch():
    losses = iter([3.0, 2.0, 2.5, 2.6, 1.0])
    weights, epoch_count = fit_linear_layer(
        OptimiserSettings(epochs=50, patience=2), held_out=lambda layer: torch.tensor(next(losses))
    )
    assert epoch_count == 4
    torch.testing.assert_close(weights, fit_linear_layer(OptimiserSettings(epochs=2))[0], rtol=0, atol=0)


def test_train_module_resumes_to_same_weights_when_interrupted_mid_epoch(tmp_path):
    settings, group, steps = (
        OptimiserSettings(epochs=5, batch=50, rate=0.1),
        ProcessGroup(checkpoint_directory=Location.parse(tmp_path)),
        [],
    )

    def raise_once(indices):
        steps.append(indices)
        if len(steps) == 11:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit_linear_layer(settings, group, on_step=raise_once)
    torch.testing.assert_close(
        fit_linear_layer(settings, group, on_step=raise_once)[0], fit_linear_layer(settings)[0], rtol=0, atol=0
    )
    assert len(steps) == 11 + 3 * 4


def test_sdae_separates_synthetic_clusters():
    rng = np.random.default_rng(0)
    cluster_indices = rng.integers(4, size=1500)
    rows = (rng.normal(size=(4, 291))[cluster_indices] + rng.normal(0, 1, (1500, 291))).astype(np.float32)
    settings = SdaeSettings(epochs=5, pretrain_epochs=3)
    encoder = ListDataset([build_point_block([("v", rows)], 291, 0)]).train(
        lambda *rank: train_sdae(*rank, settings=settings, seed=0)
    )
    codes = sigmoid(compute_logits(encoder, rows))
    means = np.array([codes[cluster_indices == cluster].mean(axis=0) for cluster in range(4)])
    assert np.mean(((codes[:, None] - means) ** 2).sum(axis=2).argmin(axis=1) == cluster_indices) > 0.98


@pytest.mark.parametrize("sizes", [(300, 500, 40), (700,)], ids=["unequal shards", "an empty shard"])
@pytest.mark.parametrize("backend", ["horovod", "ddp"])
def test_two_ranks_match_single_process_weights(spark, tmp_path, backend, sizes):
    settings = SdaeSettings(epochs=2, pretrain_epochs=1, batch=128)

    def make_block(size):
        return build_point_block(
            [(str(size), np.random.default_rng(size).standard_normal((size, 291), np.float32))], 291, 0
        )

    def run_rank(shard, group):
        return train_sdae(shard, group, settings=settings, seed=0), group.size, len(shard)

    def train_with_ranks(ranks):
        cluster = Cluster("test", Location.parse(tmp_path), TrainingSettings(ranks=ranks, backend=backend))
        return cluster.create_dataset(sizes, make_block).train(run_rank)

    (single_rank_weights, *_), (two_rank_weights, size, shard) = train_with_ranks(1), train_with_ranks(2)
    assert (size, shard) == (2, len(sizes[::2]))
    for name, weights in single_rank_weights.items():
        assert_same_weights(two_rank_weights[name], weights)


def test_ranks_setting_does_not_change_weights(indexed, tmp_path):
    encoders = []
    for ranks in (1, 2):
        workspace = shutil.copytree(indexed, tmp_path / str(ranks))
        # Seed 0 has a gradient near zero, where Adam amplifies the rounding error. Seed 1's differences are < 1e-6.
        medspark.train_sdae(workspace, settings={**FAST_TRAINING_SETTINGS, "seed": 1, "training.ranks": ranks})
        encoders.append(load_state(Location.parse(next(workspace.glob("bases/sdae-*"))))[0])
    assert_same_weights(encoders[0]["weight0"], encoders[1]["weight0"])


def test_train_error_names_ranks_setting_when_too_few_slots(workspace):
    with pytest.raises(medspark.UserError, match=r"needs 999 task slots.*training\.ranks"):
        medspark.train_sdae(workspace, settings={"training.ranks": 999})


@pytest.mark.parametrize("backend", ["horovod", "ddp"])
def test_rank_exception_is_reported_without_relaunch(spark, tmp_path, backend):
    def run_rank(shard, group):
        if group.rank == 1:
            with open(tmp_path / "launches", "a") as launches:
                launches.write("x")
            raise ZeroDivisionError("test error")
        group.allreduce(torch.zeros(1))

    cluster = Cluster("test", Location.parse(tmp_path / "scratch"), TrainingSettings(ranks=2, backend=backend))
    with pytest.raises(medspark.MedsparkError, match=r"failed on rank 1 \(ZeroDivisionError: test error\)"):
        cluster.create_dataset([1, 2], int).train(run_rank)
    assert (tmp_path / "launches").read_text() == "x"
