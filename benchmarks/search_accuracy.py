"""Measure search accuracy without training: by example, after verdicts, by name, and in locating an excerpt.

    python benchmarks/search_accuracy.py example WORKSPACE LABELS --clips ESC10_LABELS --times TIMES
    python benchmarks/search_accuracy.py name WORKSPACE LABELS
    python benchmarks/search_accuracy.py place WORKSPACE RECORDING

The workspace is indexed already. Figures are on the videos outside the training split.
The clips are those of folds 1 to 3, in a directory next to their labels. Verdicts are simulated from TIMES.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
from timing import load_waveform

import medspark
from medspark.core.arrays import Array
from medspark.core.location import Location
from medspark.evaluation.metrics import compute_average_precision
from medspark.inputs.labels.reading import read_labels

CLASS_NAMES_BY_EVENT = {
    "air_conditioner": "Air conditioning",
    "baby_cry": "Baby cry",
    "car_horn": "Car horn",
    "crying_baby": "Baby cry",
    "crackling_fire": "Fire",
    "dog": "Dog",
    "sneezing": "Sneeze",
    "chainsaw": "Chainsaw",
    "children_playing": "Children playing",
    "clock_tick": "Tick-tock",
    "dog_bark": "Dog",
    "drilling": "Drill",
    "engine_idling": "Idling",
    "fire_crackling": "Fire",
    "gun_shot": "Gunshot",
    "helicopter": "Helicopter",
    "jackhammer": "Jackhammer",
    "person_sneeze": "Sneeze",
    "rain": "Rain",
    "rooster": "Crowing",
    "sea_waves": "Waves",
    "siren": "Siren",
    "street_music": "Music",
}
TRIPLE_COUNT, VERDICT_QUERY_COUNT, ROUND_COUNT, EXCERPT_COUNT, SAMPLE_RATE = 8, 4, 4, 100, 44_100


class LabelledCollection:
    def __init__(self, workspace: Path, labels: Path) -> None:
        rows = read_labels(labels)
        self.workspace, self.size = workspace, len(rows)
        self.test_events = {row.path: row.event for row in rows if row.split != "train"}
        self.events = sorted(set(self.test_events.values()) - {""})

    def search_hits(self, **query: Any) -> list[dict[str, Any]]:
        hits = medspark.search(self.workspace, top=self.size, **query).to_pylist()
        return [{**hit, "name": Location.parse(hit["uri"]).name} for hit in hits]

    def get_relevance(self, hits: list[dict[str, Any]], event: str) -> Array:
        return np.array([self.test_events[hit["name"]] == event for hit in hits if hit["name"] in self.test_events])

    def compute_ranking_precision(self, hits: list[dict[str, Any]], event: str) -> float:
        scores = np.array([hit["score"] for hit in hits if hit["name"] in self.test_events])
        return compute_average_precision(self.get_relevance(hits, event), scores)


def measure_example_search(collection: LabelledCollection, clips: Path, times: Path) -> None:
    rng, clips_by_event, spans = np.random.default_rng(0), defaultdict[str, list[Any]](list), defaultdict(list)
    for row in read_labels(clips):
        clips_by_event[row.event] += list(clips.parent.glob(f"*/{row.path}")) if int(row.fold) <= 3 else []
    for row in read_labels(times):
        spans[row.path, row.event].append(row.span)
    single_clip_precisions, triple_precisions, after_verdicts = [], [], []
    for event, files in clips_by_event.items():
        single_clip_precisions += [
            collection.get_relevance(collection.search_hits(like=file), event)[:10].mean() for file in files
        ]
        for _ in range(TRIPLE_COUNT):
            triple_precisions.append(
                collection.get_relevance(collection.search_hits(like=list(rng.permutation(files)[:3])), event)[
                    :10
                ].mean()
            )
        after_verdicts += [
            simulate_review(collection, file, event, spans) for file in rng.permutation(files)[:VERDICT_QUERY_COUNT]
        ]
    print(
        f"Precision at 10: one clip {np.mean(single_clip_precisions):.3f}, three clips {np.mean(triple_precisions):.3f}"
    )
    print("MAP after 0, 10, 20, 30 and 40 verdicts:", np.mean(after_verdicts, axis=0).round(3))


def simulate_review(
    collection: LabelledCollection, clip: Path, event: str, spans: dict[tuple[str, str], Any]
) -> list[float]:
    """Return the average precision before and after each round of simulated verdicts.

    Each round labels the top moments of the ten highest-ranked training videos that have no verdict yet.
    """
    verdicts: dict[str, dict[str, Any]] = {}
    precisions = []
    for _ in range(ROUND_COUNT + 1):
        labels = pa.Table.from_pylist(list(verdicts.values())) if verdicts else None
        hits = collection.search_hits(like=clip, name=event, labels=labels)
        precisions.append(collection.compute_ranking_precision(hits, event))
        for hit in [hit for hit in hits if hit["name"] not in collection.test_events and hit["id"] not in verdicts][
            :10
        ]:
            overlaps_event = any(
                start < hit["end_s"] and hit["start_s"] < end for start, end in spans[hit["name"], event]
            )
            verdict = {key: hit[key] for key in ("id", "uri", "event", "start_s", "end_s")}
            verdicts[hit["id"]] = {**verdict, "verdict": "yes" if overlaps_event else "no"}
    return precisions


def measure_name_search(collection: LabelledCollection) -> None:
    precisions = [
        collection.compute_ranking_precision(collection.search_hits(sound=CLASS_NAMES_BY_EVENT[event]), event)
        for event in collection.events
    ]
    print(f"MAP by name: {np.mean(precisions):.3f}")


def measure_excerpt_localisation(workspace: Path, recording: Path) -> None:
    """Search for random 3 s excerpts, as MP3 at 64 kbit/s, that have at least 1 s of non-silent audio."""
    waveform, rng, is_located = load_waveform(recording, SAMPLE_RATE), np.random.default_rng(0), list[bool]()
    with tempfile.TemporaryDirectory() as directory:
        while len(is_located) < EXCERPT_COUNT:
            start = rng.integers(len(waveform) - 3 * SAMPLE_RATE)
            if np.sum(np.abs(excerpt := waveform[None, start : start + 3 * SAMPLE_RATE]) > 1e-4) < SAMPLE_RATE:
                continue
            with av.open(file := f"{directory}/{start}.mp3", "w") as container:
                track = container.add_stream("mp3", rate=SAMPLE_RATE, layout="mono", bit_rate=64_000)
                assert isinstance(track, av.AudioStream)
                frame = av.AudioFrame.from_ndarray(excerpt, "fltp", "mono")
                frame.rate = SAMPLE_RATE
                container.mux(track.encode(frame) + track.encode())
            (hit,) = medspark.search(workspace, like=file, top=1).to_pylist()
            is_located.append(
                Location.parse(hit["uri"]).name == recording.name and abs(hit["start_s"] - start / SAMPLE_RATE) <= 1
            )
    print(f"Source position ranked first, within 1 s: {sum(is_located)} of {EXCERPT_COUNT}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=["example", "name", "place"])
    for name in ("workspace", "file", "--clips", "--times"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    if arguments.kind == "place":
        measure_excerpt_localisation(arguments.workspace, arguments.file)
    elif arguments.kind == "name":
        measure_name_search(LabelledCollection(arguments.workspace, arguments.file))
    else:
        measure_example_search(
            LabelledCollection(arguments.workspace, arguments.file), arguments.clips, arguments.times
        )
