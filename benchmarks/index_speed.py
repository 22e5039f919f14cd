"""Compare `index` with librosa, and `score` with `index`, as whole commands with warm numba caches."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from timing import ROOT, PeerComparison, measure_command, measure_medspark

ROUND_COUNT = 3


def time_librosa(directory: Path) -> float:
    return measure_command(sys.executable, ROOT / "benchmarks" / "librosa_peer.py", directory).seconds


def compare_indexing(videos: Path, labels: Path, scratch_directory: Path) -> Iterator[PeerComparison]:
    (warm_up_directory := scratch_directory / "four").mkdir()
    for path in sorted(videos.iterdir())[:4]:
        shutil.copy(path, warm_up_directory)
    time_librosa(warm_up_directory)
    measure_medspark("index", warm_up_directory, "-w", scratch_directory / "warm")
    round_times = []
    for round_index in range(ROUND_COUNT):
        round_times.append(
            (
                measure_medspark("index", videos, "-w", scratch_directory / f"ws-{round_index}").seconds,
                time_librosa(videos),
            )
        )
        print("medspark and librosa:", *map("{:.1f} s".format, round_times[-1]), file=sys.stderr)
    medspark_s, peer_s = map(median, zip(*round_times, strict=True))
    yield PeerComparison(stage="index, the whole command", peer="librosa", peer_s=peer_s, medspark_s=medspark_s)
    measure_medspark("train", "--labels", labels, "-w", scratch_directory / "ws-0")
    yield PeerComparison(
        stage="score, the whole command",
        peer="index",
        peer_s=medspark_s,
        medspark_s=measure_medspark("score", "-w", scratch_directory / "ws-0").seconds,
    )
