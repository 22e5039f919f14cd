"""The declared versions that key stored fits, and the independence of `training/` from any one detector."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest

from medspark import training
from medspark.detectors import registry
from medspark.features import context
from medspark.training.version import get_versions


@pytest.mark.parametrize("name", registry.DETECTOR_NAMES)
def test_get_versions_changes_with_detector_version(name):
    detector = registry.build_detector(name, {}, 0)
    assert get_versions(replace(detector, version=detector.version + 1)) != get_versions(detector)


def test_context_version_invalidates_only_detectors_that_read_context_features(monkeypatch):
    detectors = {name: registry.build_detector(name, {}, 0) for name in registry.DETECTOR_NAMES}
    original_versions = {name: get_versions(detector) for name, detector in detectors.items()}
    monkeypatch.setattr(context, "VERSION", context.VERSION + 1)
    changed_names = {name for name, detector in detectors.items() if get_versions(detector) != original_versions[name]}
    assert changed_names == {"linear", "mil"}


def test_training_has_no_detector_name_literal():
    trees = [ast.parse(path.read_bytes()) for path in Path(training.__file__).parent.rglob("*.py")]
    literals = {node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    assert "bases" in literals
    assert literals.isdisjoint(registry.DETECTOR_NAMES)
