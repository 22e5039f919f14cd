"""The declared versions that are part of the key of every stored fit and front end."""

from medspark.detectors.protocol import Detector
from medspark.features import context

TRAINING_VERSION = 1
"""Increase it with any change in `training/`, `ml/` or the detectors' shared modules that changes a fit's arrays."""


def get_versions(detector: Detector) -> list[int]:
    """Return the versions of the training procedure, of `detector`, and of the context features if it reads them."""
    return [TRAINING_VERSION, detector.version, *([context.VERSION] if detector.uses_context_features else [])]
