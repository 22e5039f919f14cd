"""Compare the speed of every stage with a peer implementation, in one run.

    python benchmarks/peers.py VIDEOS LABELS [--only index codebook ubm encoder]

VIDEOS is a directory of videos, and LABELS their labels.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import encoder_speed
import index_speed
import learning_speed
from timing import PeerComparison, build_parser

from medspark.cli import display

COMPARISONS: dict[str, Callable[[Path, Path, Path], Iterator[PeerComparison]]] = {
    "index": index_speed.compare_indexing,
    "codebook": lambda videos, labels, scratch_directory: learning_speed.compare_codebook_training(scratch_directory),
    "ubm": lambda videos, labels, scratch_directory: learning_speed.compare_mixture_training(scratch_directory),
    "encoder": lambda videos, labels, scratch_directory: encoder_speed.compare_encoders(videos),
}


def main() -> None:
    parser = build_parser(__doc__, "videos", "labels")
    parser.add_argument("--only", nargs="+", choices=COMPARISONS, default=list(COMPARISONS))
    arguments = parser.parse_args()
    comparisons = []
    with tempfile.TemporaryDirectory() as scratch_directory:
        for comparison in (
            comparison
            for name in arguments.only
            for comparison in COMPARISONS[name](arguments.videos, arguments.labels, Path(scratch_directory))
        ):
            print(comparison, file=sys.stderr, flush=True)
            comparisons.append(comparison)
    header = ["stage", "peer", "peer s", "medspark s", "times as fast", "agreement"]
    rows = (
        [
            comparison.stage,
            comparison.peer,
            comparison.peer_s,
            comparison.medspark_s,
            comparison.peer_s / comparison.medspark_s,
            comparison.agreement,
        ]
        for comparison in comparisons
    )
    print(*display.format_table(header, rows), sep="\n")


if __name__ == "__main__":
    main()
