"""Totals of the index, cached per data file so that `status` need not open thousands of files.

Data files are immutable, so cached statistics stay valid. A file without cached statistics is read.
"""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from medspark.core.results import IndexTotals
from medspark.workspace.index_table import STATUSES
from medspark.workspace.table import DataFile, Snapshot
from medspark.workspace.workspace import Workspace

_CACHE_FILE = "index-tallies.json"

FileStatistics = dict[str, float]
"""The video count per status, the audio duration under `seconds`, and the count of music videos under `music`."""


def _load_statistics(workspace: Workspace, snapshot: Snapshot) -> dict[str, FileStatistics]:
    statistics_by_file = (workspace.root / _CACHE_FILE).read_json() or {}
    uncached_files = [file for file in snapshot.files if file.name not in statistics_by_file]
    with ThreadPoolExecutor(1 if workspace.root.is_local else 16) as pool:
        statistics_by_file.update(
            zip(
                (file.name for file in uncached_files),
                pool.map(partial(_compute_file_statistics, workspace), uncached_files),
                strict=True,
            )
        )
    return {file.name: statistics_by_file[file.name] for file in snapshot.files}


def compute_index_totals(workspace: Workspace, snapshot: Snapshot) -> IndexTotals:
    by_file = _load_statistics(workspace, snapshot).values()
    sums = {name: sum(statistics.get(name, 0) for statistics in by_file) for name in (*STATUSES, "seconds", "music")}
    statuses = {name: int(sums[name]) for name in STATUSES}
    return {
        "videos": snapshot.row_count,
        "statuses": statuses,
        "hours": sums["seconds"] / 3600,
        "music": int(sums["music"]),
    }


def save_statistics(workspace: Workspace) -> None:
    (workspace.root / _CACHE_FILE).write_json(_load_statistics(workspace, workspace.index.load_snapshot()))


def _compute_file_statistics(workspace: Workspace, file: DataFile) -> FileStatistics:
    rows = workspace.index.read_columns(file, ["status", "duration_s", "music_ratio"])
    music_count = int(np.sum(rows["music_ratio"].to_numpy() > workspace.features.music_verdict))
    duration_s = float(np.nansum(rows["duration_s"].to_numpy()))
    return {**Counter(rows["status"].to_pylist()), "seconds": duration_s, "music": music_count}
