"""The detectors by name. A detector's code is imported only when it is used.

Detector NAME is the package of that name, with `settings.Settings` and `detector.Detector(settings, seed)`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from medspark.core.settings_base import SettingsModel

if TYPE_CHECKING:
    from medspark.detectors.protocol import Detector

DETECTOR_NAMES = ("bow", "dnn", "ivector", "linear", "mil")
FUSED = "fused"
"""The name of the fused model, which combines the trained detectors."""


def load_settings_class(name: str) -> type[SettingsModel]:
    settings: type[SettingsModel] = import_module(f"medspark.detectors.{name}.settings").Settings
    return settings


def build_detector(name: str, settings: dict[str, Any], seed: int) -> Detector:
    module = import_module(f"medspark.detectors.{name}.detector")
    detector: Detector = module.Detector(load_settings_class(name)(**settings), seed)
    return detector
