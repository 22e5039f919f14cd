"""The settings tree. Individual keys override a TOML file, which overrides the defaults."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from pydantic import BeforeValidator, Field, ValidationError, create_model
from pydantic.fields import FieldInfo

from medspark.core.errors import UserError
from medspark.core.settings_base import SettingsModel
from medspark.detectors import registry
from medspark.evaluation.settings import ReportSettings
from medspark.features.settings import FeatureSettings
from medspark.inputs.settings import CorpusSettings, IndexSettings
from medspark.ml.settings import TrainingSettings

if TYPE_CHECKING:
    from medspark.detectors.protocol import Detector

PRESET_DIRECTORY = Path(__file__).parent / "conf"


class Options(TypedDict, total=False):
    """The keyword arguments that every public function accepts in addition to its own."""

    config: str | os.PathLike[str] | None
    """A TOML file, or the name of a preset, such as "amid-2"."""
    settings: Mapping[str, Any] | None
    """Individual keys, such as {"training.ranks": 2}."""
    detectors: Sequence[str] | None


class Settings(SettingsModel):
    seed: int = Field(0, description="The seed of all random number generation.")
    detectors: tuple[str, ...] = Field(
        ("bow", "dnn", "linear", "mil"), min_length=1, description="The detectors to train and evaluate."
    )
    prior: Annotated[float | None, BeforeValidator(lambda value: None if value == "auto" else value)] = Field(
        None,
        ge=1e-6,
        le=0.5,
        description="The fraction of videos with an event. By default, or with `auto`, it is estimated per event.",
    )
    window_s: float | None = Field(
        None,
        ge=0,
        le=600,
        description="The scoring window for long videos. The default matches the examples, and 0 disables it.",
    )
    index: IndexSettings = IndexSettings()
    features: FeatureSettings = FeatureSettings()
    corpus: CorpusSettings = CorpusSettings()
    report: ReportSettings = ReportSettings()
    training: TrainingSettings = TrainingSettings()

    def get_detector_settings(self, name: str) -> dict[str, Any]:
        section: SettingsModel = getattr(self, name)
        return section.model_dump(mode="json")

    def build_detector(self, name: str) -> Detector:
        return registry.build_detector(name, self.get_detector_settings(name), self.seed)


_DETECTOR_FIELDS: dict[str, Any] = {
    name: (registry.load_settings_class(name), registry.load_settings_class(name)()) for name in registry.DETECTOR_NAMES
}
AllSettings = create_model("AllSettings", __base__=Settings, **_DETECTOR_FIELDS)


def iter_fields(section: type[SettingsModel] = AllSettings, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted key and the field definition of each setting in `section`."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, SettingsModel):
            yield from iter_fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def load_settings(options: Options, inherited: Mapping[str, Any] | None = None) -> Settings:
    """Return the validated settings: `options` override the `inherited` values, which override the defaults."""
    for name in set(options) - set(Options.__annotations__):
        raise TypeError(f"unexpected keyword argument {name!r}")
    config = options.get("config")
    values_by_key = {
        **dict(flatten_settings(inherited or {})),
        **(_read_config_file(_resolve_config_path(os.fspath(config), Path()), ()) if config else {}),
        **dict(flatten_settings(options.get("settings") or {})),
    }
    if options.get("detectors"):
        values_by_key["detectors"] = options["detectors"]
    known_fields = dict(iter_fields())
    tree: dict[str, Any] = {}
    for key, value in values_by_key.items():
        if key not in known_fields:
            raise UserError(f"Unknown setting {key!r}; the nearest is {_find_nearest_key(key, list(known_fields))!r}.")
        if isinstance(known_fields[key].default, tuple) and isinstance(value, str | int):
            value = [item.strip() for item in str(value).strip("[]").split(",")]
        *section_names, leaf_name = key.split(".")
        branch = tree
        for name in section_names:
            branch = branch.setdefault(name, {})
        branch[leaf_name] = value
    try:
        settings = AllSettings(**tree)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(part for part in first_error["loc"] if isinstance(part, str))
        raise UserError(
            f"Setting {key}={first_error['input']!r}: {first_error['msg'][0].lower()}{first_error['msg'][1:]}."
        ) from None
    for name in settings.detectors:
        if name not in (*registry.DETECTOR_NAMES, registry.FUSED):
            raise UserError(
                f"Unknown detector {name!r}; choose from {', '.join(registry.DETECTOR_NAMES)}, or {registry.FUSED}."
            )
    selected_detectors = tuple(name for name in registry.DETECTOR_NAMES if name in settings.detectors)
    return settings.model_copy(update={"detectors": selected_detectors or Settings().detectors})


def parse_assignment(text: str) -> tuple[str, Any]:
    """Return the key and the value of `key=value`. The value is parsed as TOML, or else kept as a string."""
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"--set takes key=value, not {text!r}.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value.strip()


def flatten_settings(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of `tree`."""
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_settings(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _find_nearest_key(key: str, known_keys: list[str]) -> str:
    suffix_matches = [name for name in known_keys if name.endswith(f".{key}")]
    return difflib.get_close_matches(key, suffix_matches or known_keys, n=1, cutoff=0)[0]


def _resolve_config_path(name: str, directory: Path) -> Path:
    """Return the path of the file `name` in `directory`, or else of the preset `name`."""
    path = directory / name
    if not re.fullmatch(r"[\w-]+", name) or os.path.isfile(path):
        return path
    presets = sorted(preset.stem for preset in PRESET_DIRECTORY.glob("*.toml"))
    if name not in presets:
        raise UserError(f"{path} is neither a file nor a preset. The presets are {', '.join(presets)}.")
    return PRESET_DIRECTORY / f"{name}.toml"


def _read_config_file(path: Path, extended_by: tuple[Path, ...]) -> dict[str, Any]:
    """Return the file's values by dotted key. They override those of the file or preset that it `extends`."""
    if path.resolve() in extended_by:
        raise UserError(f"{path} extends itself.")
    try:
        keys = dict(flatten_settings(tomllib.loads(path.read_text(encoding="utf-8-sig"))))
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as TOML: {getattr(error, 'strerror', None) or error}") from None
    parent = keys.pop("extends", None)
    return (
        {**_read_config_file(_resolve_config_path(str(parent), path.parent), (*extended_by, path.resolve())), **keys}
        if parent
        else keys
    )
