"""ESC-50 and UrbanSound8K, whose clips were cut from longer recordings on Freesound."""

import re
from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import replace

from medspark.inputs.labels.columns import ColumnMapping
from medspark.inputs.labels.label import Label

_MAX_GROUPS_ACROSS_FOLDS = 10
_ESC50_CLIP = re.compile(r"\d-\d+-[A-Z]+(-\d+)?\.\w+")


def find_recording_column(header: Set[str]) -> str | None:
    """Return the column that identifies a clip's source recording, or None for a table of another dataset."""
    if "src_file" in header and not header.isdisjoint(("category", "esc10", "take")):
        return "src_file"
    if "fsid" in header and not header.isdisjoint(("slice_file_name", "salience")):
        return "fsid"
    return None


def drop_recording_times(header: Set[str]) -> Set[str]:
    """Remove UrbanSound8K's `start` and `end`, which are times in the source recording and not in the clip."""
    return header - {"start", "end"} if find_recording_column(header) == "fsid" else header


def group_by_recording(columns: ColumnMapping, recording: str) -> ColumnMapping:
    return replace(columns, selected={"group": recording, **columns.selected})


def keep_published_folds(labels: Iterable[Label]) -> list[Label]:
    """Split the group of each recording that spans several published folds into one group per fold.

    If more than `_MAX_GROUPS_ACROSS_FOLDS` recordings span folds, the folds are not the published ones. The groups are
    then unchanged, so `build_targets` rejects them.
    """
    labels = list(labels)
    folds_by_group = defaultdict(set)
    for label in labels:
        folds_by_group[label.group].add(label.fold)
    cross_fold_groups = {group for group, fold_names in folds_by_group.items() if group and len(fold_names) > 1}
    if len(cross_fold_groups) > _MAX_GROUPS_ACROSS_FOLDS:
        return labels
    return [
        replace(label, group=f"{label.group} in fold {label.fold}") if label.group in cross_fold_groups else label
        for label in labels
    ]


def add_extensionless_aliases(labels: Iterable[Label], *, is_known_dataset: bool) -> Iterable[Label]:
    """Add each clip's path without its extension as an alias, since these datasets exist in several encodings."""
    for label in labels:
        is_clip = "." in label.path and (is_known_dataset or _ESC50_CLIP.fullmatch(label.path))
        yield replace(label, aliases=(*label.aliases, label.path.rpartition(".")[0])) if is_clip else label
