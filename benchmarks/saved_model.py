"""Measure a saved model's latency for one video, and the difference between its scores and the workspace's.

python benchmarks/saved_model.py WORKSPACE VIDEO

The workspace must be scored. The VIDEO is any file of about a minute.
"""

import statistics
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from timing import build_parser, time_call

import medspark

_COMPARED_VIDEO_COUNT, _ROUND_COUNT = 50, 21


def main(workspace: Path, video: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        size_bytes = medspark.save_model(workspace, f"{directory}/model")["bytes"]
        loading_s, model = time_call(medspark.load_model, f"{directory}/model")
        medspark.export(workspace, out=f"{directory}/scores.parquet")
        stored_scores = {
            (row["uri"], row["event"]): row["score"] for row in pq.read_table(f"{directory}/scores.parquet").to_pylist()
        }
    cold_s, *warm_times_s = (time_call(model.detect, video)[0] for _ in range(1 + _ROUND_COUNT))
    uris = sorted({uri for uri, _ in stored_scores})[:_COMPARED_VIDEO_COUNT]
    difference = max(
        abs(row["score"] - stored_scores[row["uri"], row["event"]]) for row in model.detect(uris).to_pylist()
    )
    print(f"The file has {size_bytes / 1e6:.1f} MB and {len(model.events)} events, and loads in {loading_s:.1f} s.")
    print(f"The video takes {cold_s:.3f} s at first, and then {statistics.median(warm_times_s):.3f} s (median).")
    print(f"On {len(uris)} videos, scores differ from the workspace's by {difference:.1g} at most.")


if __name__ == "__main__":
    main(**vars(build_parser(__doc__, "workspace", "video").parse_args()))
