"""Build the benchmarks' inputs from the public sets.

    python benchmarks/make_data.py OUT --esc50 ESC-50-master [--urban UrbanSound8K]
    python benchmarks/make_data.py OUT --ucf101 UCF-101

ESC-50 is at https://github.com/karolpiczak/ESC-50 (0.6 GB), and UrbanSound8K at https://zenodo.org/record/1203745
(6 GB), and UCF101 at https://www.crcv.ucf.edu/data/UCF101.php (7 GB). OUT gets `esc10`, `mixtures` and `long` from the
first, `urban` from the second and `ucf15` from the third.
Each set has its files in `media/` and a `labels.csv`. `mixtures` and `long` also have a `times.csv`.
It needs the ffmpeg program, 2 GB of disk and about ten minutes.
"""

import argparse
import csv
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from timing import load_waveform

from medspark.core.arrays import Array

SAMPLE_RATE, LONG_RECORDING_COUNT = 44_100, 4
VIDEO_COUNTS = {"train": (30, 150), "test": (15, 400)}
"""By split: the video count per event, and the background video count."""
UCF15_EVENTS = (
    "Archery",
    "BasketballDunk",
    "BodyWeightSquats",
    "BoxingPunchingBag",
    "CricketBowling",
    "CricketShot",
    "CuttingInKitchen",
    "FieldHockeyPenalty",
    "FloorGymnastics",
    "FrisbeeCatch",
    "FrontCrawl",
    "Haircut",
    "LongJump",
    "SkyDiving",
    "Surfing",
)
TIMES_COLUMNS = ("path", "event", "start_s", "end_s")


class Clip(NamedTuple):
    file: Path
    event: str
    fold: int
    recording: str


class Video(NamedTuple):
    name: str
    event: str
    split: str
    spans: list[tuple[float, float]]


def write_table(file: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with open(file, "w", newline="") as output:
        csv.writer(output).writerows([header, *rows])


def copy_dataset(output_directory: Path, clips: Sequence[Clip]) -> None:
    (output_directory / "media").mkdir(parents=True)
    for clip in clips:
        shutil.copy(clip.file, output_directory / "media")
    write_table(
        output_directory / "labels.csv",
        ("path", "event", "fold", "group"),
        ((clip.file.name, *clip[1:]) for clip in clips),
    )


@lru_cache(2000)
def load_normalised_clip(file: Path) -> Array:
    """Load a clip, trim the trailing silence with which ESC-50 pads short clips, and scale it to unit power."""
    waveform = load_waveform(file, SAMPLE_RATE)
    waveform = waveform[: len(waveform) - np.argmax(np.abs(waveform[::-1]) > 1e-4)]
    return waveform / waveform.std()


def generate_soundtrack(
    rng: np.random.Generator, background_files: list[Path], event_files: list[Path]
) -> tuple[Array, list[tuple[float, float]]]:
    """Return a waveform of 10 to 40 s, and the (start_s, end_s) spans of its events.

    Background clips are concatenated at -18 to -3 dB, and one or two event clips are mixed in at -6 to 0 dB.
    """

    def sample_clip(files: list[Path], gain_range_db: tuple[int, int]) -> Array:
        return load_normalised_clip(files[rng.integers(len(files))]) * 10 ** (rng.uniform(*gain_range_db) / 20)

    sample_count, chunks = rng.integers(10 * SAMPLE_RATE, 40 * SAMPLE_RATE), [np.empty(0)]
    while sum(map(len, chunks)) < sample_count:
        chunks.append(sample_clip(background_files, (-18, -3)))
    waveform, spans = np.concatenate(chunks)[:sample_count] + rng.normal(0, 0.01, sample_count), []
    for clip in (sample_clip(event_files, (-6, 0)) for _ in range(rng.integers(1, 3) if event_files else 0)):
        start = int(rng.integers(sample_count - len(clip)))
        waveform[start : start + len(clip)] += clip
        spans.append((round(start / SAMPLE_RATE, 2), round((start + len(clip)) / SAMPLE_RATE, 2)))
    return waveform / np.abs(waveform).max() * 10 ** (rng.uniform(-15, -1) / 20), spans


def encode_waveform(waveform: Array, file: Path, *options: str) -> None:
    source = ["-f", "f32le", "-ar", str(SAMPLE_RATE), "-i", "-"]
    subprocess.run(
        ["ffmpeg", "-v", "error", *source, *options, file], input=waveform.astype("<f4").tobytes(), check=True
    )


def make_mixtures(output_directory: Path, clips: Sequence[Clip], events: Sequence[str], scale: float) -> list[Video]:
    """Write the mixtures. Training uses folds 1 to 3, and the test split only recordings absent from those folds."""
    pools, training_recordings = defaultdict(list), {clip.recording for clip in clips if clip.fold <= 3}
    for clip in clips:
        if clip.fold <= 3 or clip.recording not in training_recordings:
            pools["train" if clip.fold <= 3 else "test", clip.event if clip.event in events else ""].append(clip.file)
    plan = [
        (event, split)
        for split, (event_count, background_count) in VIDEO_COUNTS.items()
        for event in [*events] * round(scale * event_count) + [""] * round(scale * background_count)
    ]
    (output_directory / "media").mkdir(parents=True)

    def make_video(video_index: int, plan_index: int) -> Video:
        (event, split), name = plan[plan_index], f"{video_index:05}.mp4"
        waveform, spans = generate_soundtrack(
            np.random.default_rng(video_index), pools[split, ""], pools[split, event] if event else []
        )
        video_options = ["-f", "lavfi", "-i", "color=s=160x120:r=5", "-shortest"]
        encode_waveform(
            waveform,
            output_directory / "media" / name,
            *video_options,
            "-ac",
            "2",
            "-aac_coder",
            "fast",
            "-b:a",
            "128k",
        )
        return Video(name=name, event=event, split=split, spans=spans)

    with ThreadPoolExecutor() as pool:
        videos = list(pool.map(make_video, range(len(plan)), np.random.default_rng(0).permutation(len(plan))))
    write_table(output_directory / "labels.csv", ("path", "event", "split"), (video[:3] for video in videos))
    write_table(
        output_directory / "times.csv",
        TIMES_COLUMNS,
        ((video.name, video.event, *span) for video in videos for span in video.spans),
    )
    return videos


def make_long_recordings(output_directory: Path, mixtures: Path, videos: Sequence[Video]) -> None:
    """Concatenate the test videos into `LONG_RECORDING_COUNT` recordings."""
    (output_directory / "media").mkdir(parents=True)
    rows = []
    for recording_index in range(LONG_RECORDING_COUNT):
        name, waveforms, start_s = f"long-{recording_index}.flac", [], 0.0
        for video in [video for video in videos if video.split == "test"][recording_index::LONG_RECORDING_COUNT]:
            rows += [
                (name, video.event, round(start_s + start, 2), round(start_s + end, 2)) for start, end in video.spans
            ]
            waveforms.append(load_waveform(mixtures / "media" / video.name, SAMPLE_RATE))
            start_s += len(waveforms[-1]) / SAMPLE_RATE
        encode_waveform(
            np.concatenate(waveforms), output_directory / "media" / name, "-ar", "22050", "-sample_fmt", "s16"
        )
    write_table(output_directory / "times.csv", TIMES_COLUMNS, rows)
    write_table(output_directory / "labels.csv", (*TIMES_COLUMNS, "split"), ((*row, "test") for row in rows))


def read_table(file: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(file.read_text().splitlines()))


def make_ucf15(output_directory: Path, ucf101: Path) -> None:
    """Copy the clips of `UCF15_EVENTS`. Official split 1 tests on groups 1 to 7; a group is one source video."""
    (output_directory / "media").mkdir(parents=True)
    rows = []
    for event in UCF15_EVENTS:
        if not (files := sorted((ucf101 / event).glob(f"v_{event}_g*_c*.avi"))):
            raise SystemExit(f"{ucf101 / event} has no clips: --ucf101 is the directory with one directory per action.")
        for file in files:
            shutil.copy(file, output_directory / "media")
            group = file.stem.split("_")[2]
            rows.append((file.name, event, f"{event}_{group}", "test" if int(group[1:]) <= 7 else "train"))
    write_table(output_directory / "labels.csv", ("path", "event", "group", "split"), rows)


def make_esc_sets(output_directory: Path, esc50: Path, scale: float) -> None:
    rows = read_table(esc50 / "meta" / "esc50.csv")
    clips = [
        Clip(esc50 / "audio" / row["filename"], row["category"], int(row["fold"]), row["src_file"]) for row in rows
    ]
    events = sorted({row["category"] for row in rows if row["esc10"] == "True"})
    copy_dataset(output_directory / "esc10", [clip for clip in clips if clip.event in events])
    make_long_recordings(
        output_directory / "long",
        output_directory / "mixtures",
        make_mixtures(output_directory / "mixtures", clips, events, scale),
    )


def main(output_directory: Path, esc50: Path | None, urban: Path | None, ucf101: Path | None, scale: float) -> None:
    if not (esc50 or urban or ucf101):
        raise SystemExit("Pass at least one of --esc50, --urban and --ucf101.")
    if output_directory.exists() and any(output_directory.iterdir()):
        raise SystemExit(f"{output_directory} is not empty: pass a new directory.")
    if esc50:
        make_esc_sets(output_directory, esc50, scale)
    if ucf101:
        make_ucf15(output_directory / "ucf15", ucf101)
    if urban:
        clips = [
            Clip(
                urban / "audio" / f"fold{row['fold']}" / row["slice_file_name"],
                row["class"],
                int(row["fold"]),
                row["fsID"],
            )
            for row in read_table(urban / "metadata" / "UrbanSound8K.csv")
        ]
        copy_dataset(output_directory / "urban", [clip for clip in clips if clip.fold in (1, 2, 10)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path, help="a new directory")
    parser.add_argument("--esc50", type=Path, help="the directory with audio/ and meta/esc50.csv")
    parser.add_argument("--urban", type=Path, help="the directory with audio/ and metadata/UrbanSound8K.csv")
    parser.add_argument("--ucf101", type=Path, help="the directory with one directory of AVI files per action")
    parser.add_argument("--scale", type=float, default=1.0, help="the mixtures' size; 1 is 1,000 videos")
    arguments = parser.parse_args()
    main(arguments.out, arguments.esc50, arguments.urban, arguments.ucf101, arguments.scale)
