"""Identify the videos that were deleted from a source, and decide whether `prune` may remove their rows."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from medspark.core.location import Location
from medspark.core.option_names import format_option
from medspark.inputs.sources.directory_listing import NOT_MEDIA

MAX_PRUNE_FRACTION, MAX_UNCONDITIONAL_PRUNE_COUNT = 0.2, 10
"""Without `force_prune`, a run removes at most this fraction of a source's videos, or this count if it is larger."""


def find_unreachable_paths(uris: Iterable[str]) -> list[bool]:
    """Return, for each URI that is missing from a directory listing, whether the file may exist but be unreachable.

    A file is unreachable behind a dangling symlink, in a directory that cannot be entered, or under an empty directory,
    which may be an unmounted disk. An object store's listing is either complete or an error.
    """
    is_inaccessible = cache(_is_inaccessible)
    return [
        location.is_local and _is_unreachable(location.path, is_inaccessible) for location in map(Location.parse, uris)
    ]


def _is_unreachable(path: str, is_inaccessible: Callable[[str], bool]) -> bool:
    if re.search(NOT_MEDIA, path):
        return False
    if os.path.lexists(path):  # The file reappeared after the listing, or it is a dangling symlink.
        return not os.path.isdir(path)
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return is_inaccessible(path)


def _is_inaccessible(directory: str) -> bool:
    if os.path.isfile(directory):
        return False
    try:
        with os.scandir(directory) as children:
            is_empty = all(child.name.startswith(".") for child in children)
    except OSError:
        return True
    return is_empty or not os.access(directory, os.X_OK)


class PruneDecision(NamedTuple):
    """The action for indexed videos that are missing from the listing."""

    update_types: tuple[str, ...]
    """The rows to remove: `deleted` from this source, and `dropped` since an older version of this manifest."""
    warnings: list[str]
    error_message: str | None


def plan_pruning(counts: Counter[str], *, prune: bool, force: bool) -> PruneDecision:
    """Decide which rows to remove, from the `IndexPlan.counts` of the whole plan.

    Nothing is removed unless `prune` is set. `force` lifts the limit, and treats a dated manifest as complete.
    """
    warnings, prune_option, force_option = [], format_option("prune", True), format_option("force_prune", True)
    # A dated manifest lists either the whole collection or only that day's additions.
    is_full_manifest = force or 2 * counts["dropped"] < counts["older_manifest_rows"]
    update_types = ("deleted", "dropped") if is_full_manifest else ("deleted",)
    prunable_count = sum(counts[update_type] for update_type in update_types)
    total_count = counts["source_rows"] + is_full_manifest * counts["older_manifest_rows"]
    if counts["inaccessible"]:
        warnings.append(
            f"{counts['inaccessible']:,} indexed videos are behind a dangling link, or in an empty or inaccessible "
            "directory, so their rows are kept. If the videos were deleted, remove that link or directory."
        )
    if not prune:
        if deleted_count := prunable_count - counts["skipped_rows"]:
            warnings.append(
                f"{deleted_count:,} indexed videos have gone from this source; {prune_option} removes them."
            )
        if counts["skipped_rows"]:
            warnings.append(
                f"{counts['skipped_rows']:,} indexed videos are now skipped or excluded; {prune_option} removes them."
            )
        return PruneDecision(update_types=(), warnings=warnings, error_message=None)
    if counts["dropped"] and not is_full_manifest:
        warnings.append(
            f"This manifest lacks {counts['dropped']:,} of the {counts['older_manifest_rows']:,} videos of older "
            f"manifests, so it is treated as additions only, and their rows are kept. {force_option} removes them."
        )
    if counts["other_source_rows"]:
        warnings.append(
            f"{counts['other_source_rows']:,} indexed videos that this manifest lacks came from other sources, so "
            f"{prune_option} keeps them. To remove them, rename this manifest to the one that listed them."
        )
    if not force and prunable_count > max(MAX_UNCONDITIONAL_PRUNE_COUNT, MAX_PRUNE_FRACTION * total_count):
        error_message = (
            f"{format_option('prune')} would remove {prunable_count:,} of this source's {total_count:,} videos, which "
            f"is over {MAX_PRUNE_FRACTION:.0%}, so none was removed. New and changed videos are indexed. "
            f"If the videos were deleted, add {force_option}."
        )
        return PruneDecision(update_types=(), warnings=warnings, error_message=error_message)
    return PruneDecision(update_types=update_types, warnings=warnings, error_message=None)
