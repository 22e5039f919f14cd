"""Time search commands on a collection with the duration of YFCC100M, and compare with FAISS.

    python benchmarks/search_speed.py WORKSPACE CLIP [--videos 784000] [--faiss]

The workspace's moments are copied, and generated videos of 37 s are added to them. Each is a slice of the real
vectors plus per-video and per-window noise, so they cluster as real ones do. `--faiss` needs faiss-cpu.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from timing import MEDSPARK_COMMAND, build_parser, measure_command, measure_medspark, time_call

from medspark.cli import display
from medspark.config import load_settings
from medspark.core.arrays import Array
from medspark.features.encoders import resolve_spec
from medspark.features.fingerprint import STEPS_PER_S
from medspark.features.moments.vectors import QUANTISATION_SCALE, VECTOR_DIM
from medspark.retrieval.moment_index import MomentIndex, decode_unit_vectors
from medspark.retrieval.rankers import VectorRanker
from medspark.retrieval.searchers.clip import open_clip_searcher
from medspark.retrieval.searchers.protocol import Query
from medspark.workspace.moments_table import SCHEMA
from medspark.workspace.workspace import Workspace

VIDEO_DURATION_S, VIDEOS_PER_FILE, VIDEOS_PER_GROUP, TOP_K, REPEAT_COUNT = 37, 10_000, 500, 100, 3
FAISS_SEARCH_SCRIPT = """
import sys, faiss, numpy as np
index = faiss.read_index(sys.argv[1], faiss.IO_FLAG_MMAP)
index.nprobe = 16
print(index.search(np.load(sys.argv[2])[None], 4000)[1][0].tolist())
"""


class MomentGenerator:
    """Generates moment rows, and records each video's exact score: its maximum cosine before int8 quantisation."""

    def __init__(self, moments: MomentIndex, query: Array, faiss_index: Any) -> None:
        self.rows = moments.table.to_dataset().to_table()
        self.real_vectors = decode_unit_vectors(b"".join(self.rows["vectors"].to_pylist()))
        self.rng, self.query, self.faiss_index = np.random.default_rng(0), query, faiss_index
        self.noise = self.rng.standard_normal((1 << 16, VECTOR_DIM), np.float32) / 20
        self.exact_scores = [np.empty(0)]

    def generate_row_group(self, start_index: int) -> pa.Table:
        rng, video_count = self.rng, VIDEOS_PER_GROUP
        vectors = self.real_vectors[
            rng.integers(len(self.real_vectors) - VIDEO_DURATION_S, size=(video_count, 1)) + np.arange(VIDEO_DURATION_S)
        ]
        vectors += sum(
            self.noise[rng.integers(len(self.noise), size=(video_count, width))] for width in (1, VIDEO_DURATION_S)
        )
        vectors /= np.linalg.norm(vectors, axis=2, keepdims=True)
        self.exact_scores.append((vectors @ self.query).max(axis=1))
        if self.faiss_index:
            self.faiss_index.add(vectors.reshape(-1, VECTOR_DIM))
        ids = [f"s3://bucket/videos/{index:032}.mp4" for index in range(start_index, start_index + video_count)]
        template_rows = self.rows.take(rng.integers(len(self.rows), size=video_count))
        columns = {
            "id": ids,
            "uri": ids,
            "revision": ["1"] * video_count,
            "duration_s": [VIDEO_DURATION_S] * video_count,
            "vectors": [video.tobytes() for video in (vectors * QUANTISATION_SCALE).round().astype(np.int8)],
            "levels": [np.full(VIDEO_DURATION_S, -20, np.int8).tobytes()] * video_count,
            "fingerprint": [rng.bytes(VIDEO_DURATION_S * STEPS_PER_S) for _ in ids],
            "sample": [None] * video_count,
            "class_peaks": template_rows["class_peaks"],
            "class_timelines": template_rows["class_timelines"],
        }
        return pa.table(columns, SCHEMA)


def main(source: Path, clip: Path, video_count: int, with_faiss: bool, scratch_directory: Path) -> None:
    workspace = shutil.copytree(source, scratch_directory / "ws")
    query = open_clip_searcher(Workspace.open(workspace), Query(like=clip), load_settings({}))
    assert isinstance(query.ranker, VectorRanker)
    table, weights, faiss_index = query.moments.table, query.ranker.weights.astype(np.float32), None
    if with_faiss:
        import faiss

        faiss_index = faiss.index_factory(VECTOR_DIM, "IVF512,SQ8", faiss.METRIC_INNER_PRODUCT)
        faiss_index.train(query.moments.sample)
    generator = MomentGenerator(query.moments, weights, faiss_index)
    start_indices = np.array_split(np.arange(0, video_count, VIDEOS_PER_GROUP), -(-video_count // VIDEOS_PER_FILE))
    seconds, files = time_call(
        lambda: [
            file for batch in start_indices for file in table.write(map(generator.generate_row_group, batch.tolist()))
        ]
    )
    table.commit_files(table.load_snapshot(), files, [])
    exact_top = set(np.argsort(-np.concatenate(generator.exact_scores))[:TOP_K].tolist())
    size_gb = sum(file.size for file in files) / 1e9
    print(f"{video_count * VIDEO_DURATION_S:,} seconds in {size_gb:.1f} GB, generated in {seconds:.0f} s")

    search, review_path = ("search", "-w", workspace), scratch_directory / "review.csv"
    hits = measure_medspark(*search, "--like", clip, "--top", 5 * TOP_K).result
    video_indices = [int(Path(hit["id"]).stem) for hit in hits if hit["id"].startswith("s3:")]
    print(f"The scan finds {len(exact_top.intersection(video_indices[:TOP_K]))} of the exact top {TOP_K}.")
    header, *lines = (
        measure_command(*MEDSPARK_COMMAND, *search, "--like", clip, "--unlabelled", "--top", 40)
        .output.decode()
        .splitlines()
    )
    review_path.write_text("\n".join([header, *(line + ("yes", "no")[index % 2] for index, line in enumerate(lines))]))
    searches: dict[str, tuple[object, ...]] = {
        "like a file": (*search, "--like", clip),
        "like a file, top 100 occurrences": (*search, "--like", clip, "--occurrences", "--top", TOP_K),
        "like a file, 40 verdicts": (*search, "--like", clip, "--labels", review_path, "--unlabelled"),
        "like an id": (*search, "--like", hits[-1]["id"]),
    }
    if query.moments.encoder and resolve_spec(query.moments.encoder).class_head:
        searches["a name"] = (*search, "--sound", "Dog")
        searches["a name, 40 verdicts"] = (*search, "--sound", "Dog", "--labels", review_path)
        searches["sounds"] = ("sounds", "-w", workspace)
    runs = {name: [measure_medspark(*command) for _ in range(REPEAT_COUNT)] for name, command in searches.items()}
    if faiss_index:
        faiss.write_index(faiss_index, str(scratch_directory / "faiss"))
        np.save(scratch_directory / "query.npy", weights)
        command = (
            sys.executable,
            "-c",
            FAISS_SEARCH_SCRIPT,
            scratch_directory / "faiss",
            scratch_directory / "query.npy",
        )
        runs["FAISS, given the vector"] = [measure_command(*command) for _ in range(REPEAT_COUNT)]
        video_indices = list(
            dict.fromkeys(window // VIDEO_DURATION_S for window in runs["FAISS, given the vector"][0].result)
        )
        print(f"FAISS finds {len(exact_top.intersection(video_indices[:TOP_K]))}.")
    rows = (
        [name, np.median([run.seconds for run in batch]), round(max(run.total_mb for run in batch))]
        for name, batch in runs.items()
    )
    print(*display.format_table(["search", "s", "MB"], rows), sep="\n")


if __name__ == "__main__":
    parser = build_parser(__doc__, "workspace", "clip")
    parser.add_argument("--videos", type=int, default=784_000)
    parser.add_argument("--faiss", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        main(arguments.workspace, arguments.clip, arguments.videos, arguments.faiss, Path(name))
