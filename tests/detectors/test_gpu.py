"""Training on a GPU gives the same results as on the CPU."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from support import ListDataset, make_targets

from medspark.detectors import registry
from medspark.detectors.bow.sdae import train_sdae
from medspark.detectors.bow.settings import SdaeSettings
from medspark.detectors.protocol import pack_examples
from medspark.ml.partitioned_dataset import ProcessGroup
from medspark.ml.sampling import build_point_block

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

EVENTS = ["a", "b", ""] * 12


@dataclass
class GpuDataset(ListDataset):
    def train(self, function):
        return function([partial(self.read, block) for block in self.blocks], ProcessGroup(device="cuda:0"))


@pytest.mark.parametrize(
    ("name", "width", "settings"),
    [
        ("dnn", 462, {"epochs": 3, "rbm_epochs": 1, "patience": 5}),
        ("dnn", 462, {"epochs": 3, "networks": "per_event"}),
        ("dnn", 14, {"epochs": 1, "frames": 0}),
        ("linear", 192, {"iterations": 5}),
        ("mil", 440, {"epochs": 3, "networks": 2}),
    ],
)
def test_detector_scores_match_cpu(name, width, settings):
    rng, detector = np.random.default_rng(0), registry.build_detector(name, settings, 0)
    lengths = [1500, *rng.integers(1, 40, len(EVENTS) - 1)]  # `mil` chooses tiles from the first
    examples = [(n, rng.normal(n % 3 / 5, 1, (rows, width)).astype(np.float32)) for n, rows in enumerate(lengths)]
    models = [
        detector.fit(dataset_class([pack_examples(examples)]), [make_targets(EVENTS)])[0]
        for dataset_class in (ListDataset, GpuDataset)
    ]
    cpu_result, gpu_result = ([detector.score(model, rows).scores for _, rows in examples] for model in models)
    np.testing.assert_allclose(gpu_result, cpu_result, atol=0.02)


def test_sdae_weights_match_cpu():
    block = build_point_block([("v", np.random.default_rng(0).standard_normal((1500, 291), np.float32))], 291, 0)
    train = partial(train_sdae, settings=SdaeSettings(epochs=2, pretrain_epochs=2), seed=0)
    cpu_result, gpu_result = (dataset_class([block]).train(train) for dataset_class in (ListDataset, GpuDataset))
    for name, weights in cpu_result.items():
        np.testing.assert_allclose(gpu_result[name], weights, atol=1e-3)
