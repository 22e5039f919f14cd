"""The workspace's directory layout, format version and recorded feature settings."""

import os
from dataclasses import dataclass
from typing import Any, TypedDict

from medspark.core.errors import UserError
from medspark.core.location import Location, PathLike
from medspark.features.settings import FeatureSettings
from medspark.workspace import index_table
from medspark.workspace.table import Table

FORMAT = 3
"""Format 2 added sidecar files and YAMNet's table. Format 3 added video references to verdicts and stored labels.

A workspace of an earlier format opens without migration.
"""

_DIRECTORIES = {
    "index",
    "embeddings",
    "moments",
    "bases",
    "fits",
    "models",
    "scores",
    "occurrences",
    "metrics",
    "runs",
    "reviews",
    "checkpoints",
    "scratch",
}


class _WorkspaceRecord(TypedDict):
    """The content of `workspace.json`."""

    format: int
    """The version of every record in the workspace."""
    features: dict[str, Any]
    """The `features.*` settings, under their documented names."""


@dataclass(frozen=True)
class Workspace:
    root: Location
    features: FeatureSettings

    @classmethod
    def open(
        cls, name: PathLike, requested_features: FeatureSettings | None = None, *, create: bool = False
    ) -> Workspace:
        """Open a workspace. Raises `UserError` if it does not exist or is incompatible.

        Args:
            name: Its path or URI.
            requested_features: Explicitly set values must equal the recorded ones, except for `encoder`.
            create: Whether to create the workspace if it does not exist.
        """
        if not os.fspath(name):
            raise UserError("The workspace path is empty.")
        root = Location.parse(name).resolve_symlinks()
        requested_features = requested_features or FeatureSettings()
        record_file = root / "workspace.json"
        if create and not record_file.is_file():
            _create_workspace(root, record_file, requested_features.model_copy(update={"encoder": None}))
        record: _WorkspaceRecord | None = record_file.read_json()
        if record is None:
            raise UserError(f"{root} is not a workspace: `medspark index SOURCE -w WORKSPACE` creates one.")
        if record["format"] > FORMAT:
            raise UserError(f"{root} was written by a newer medspark (format {record['format']}): upgrade to open it.")
        recorded_features = FeatureSettings(**record["features"])
        for key in sorted(requested_features.model_fields_set - {"encoder"}):
            if getattr(requested_features, key) != getattr(recorded_features, key):
                raise UserError(
                    f"{root} was indexed with features.{key}={getattr(recorded_features, key)}. "
                    f"For {getattr(requested_features, key)}, index into a new workspace."
                )
        return cls(root=root, features=recorded_features)

    def prepare_index_update(self) -> None:
        """Record the current format, and refresh the references of verdicts and labels before the index changes."""
        from medspark.workspace.label_edits import refresh_references  # Avoids a circular import.

        self.record_format()
        refresh_references(self)

    def record_format(self) -> None:
        """Record the current format before writing, so that an older medspark rejects data that it would misread."""
        record_file = self.root / "workspace.json"
        record = record_file.read_json()
        if record["format"] < FORMAT:
            record_file.write_json({**record, "format": FORMAT})

    def save_encoder(self, encoder: str | None) -> None:
        """Record `encoder` as the default of later runs."""
        if encoder != self.features.encoder:
            features = {**self.features.model_dump(), "encoder": encoder}
            (self.root / "workspace.json").write_json(_WorkspaceRecord(format=FORMAT, features=features))

    def override_features(self, overrides: FeatureSettings) -> FeatureSettings:
        """Return the recorded feature settings, updated with the explicitly set values of `overrides`."""
        return self.features.model_copy(update=overrides.model_dump(exclude_unset=True))

    @property
    def index(self) -> Table:
        return Table(self.root / "index", index_table.SCHEMA)

    def get_directory(self, name: str) -> Location:
        assert name in _DIRECTORIES
        return self.root / name


def _create_workspace(root: Location, record_file: Location, features: FeatureSettings) -> None:
    if root.is_file():
        raise UserError(f"{root} is a file; the workspace must be a directory.")
    # An existing `reviews/` is allowed: reviews restored from a backup are resolved against the new index.
    conflicting_names = sorted(
        _DIRECTORIES.intersection(child.base_name for child in root.list_directory()) - {"reviews"}
    )
    if conflicting_names and not record_file.is_file():  # A concurrent run may have just created the workspace.
        raise UserError(
            f"{root} is not a workspace, and already has a '{conflicting_names[0]}' entry: choose an empty directory."
        )
    try:
        record_file.write_json(_WorkspaceRecord(format=FORMAT, features=features.model_dump()))
    except OSError as error:
        raise UserError(f"The workspace {root} cannot be written: {error.strerror or error}") from None
