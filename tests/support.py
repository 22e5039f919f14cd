"""Helpers shared by several test modules."""

import json
import os
import socket
import subprocess
import sys
import time
import wave
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path

import av
import numpy as np

import medspark
from medspark.audio.decode import decode_audio
from medspark.core.location import Location
from medspark.features.extract import extract_audio_features
from medspark.features.settings import FeatureSettings
from medspark.inputs.labels.targets import NEGATIVE, POSITIVE, Example, Targets
from medspark.ml.partitioned_dataset import ProcessGroup

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
ENV = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "SPARK_LOCAL_IP": "127.0.0.1"}

LIGHT_JVM = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
"""Without these options, a short-lived JVM spends most of its time in JIT compilation."""

FAST_TRAINING_SETTINGS = {
    "bow.sdae.epochs": 8,
    "bow.sdae.pretrain_epochs": 4,
    "bow.codebook.words": 48,
    "bow.svr.models": 5,
    "dnn.layers": [48, 48],
    "dnn.epochs": 12,
    "dnn.frames": 40,
    "ivector.ubm.components": 8,
    "ivector.ubm.iterations": 4,
    "ivector.variability.rank": 12,
    "mil.networks": 2,
    "mil.width": 24,
    "mil.steps": 80,
    "mil.batch": 8,
    "report.cases": 1,
}
"""Small model sizes and step counts, with which every detector trains quickly."""


def wait_until(condition, timeout_s=120):
    """Poll `condition`, and return its first truthy value. Fail after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_s} s"
        time.sleep(0.02)
    return value


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get_index_counts(result):
    """Return the (indexed, unchanged, failed) counts of an `index` result."""
    return result["indexed"], result["unchanged"], result["failed"]


def read_index_by_file_name(workspace):
    """Return the index's rows by file name, and assert that the names are unique."""
    rows = medspark.index_table(workspace).to_table().to_pylist()
    rows_by_name = {Location.parse(row["uri"]).name: row for row in rows}
    assert len(rows_by_name) == len(rows)
    return rows_by_name


def read_comparable_rows(workspace):
    """Return, by file name, the index columns that must not depend on how a run was executed."""
    columns = ("id", "revision", "status", "duration_s", "music_ratio", "segments", "frames")
    return {name: [row[column] for column in columns] for name, row in read_index_by_file_name(workspace).items()}


def as_flags(settings):
    """Return the `--set` arguments for `settings`."""
    return [
        argument
        for key, value in settings.items()
        for argument in ("--set", f"{key}={json.dumps(value, ensure_ascii=False)}")
    ]


def run_cli(*arguments, env=ENV, **options):
    return subprocess.run([BIN / "medspark", *map(str, arguments)], capture_output=True, text=True, env=env, **options)


def run_spark_submit(job, *arguments, master="local-cluster[2,1,1024]", conf=None, env=ENV):
    """Run `job`, a path or the stem of a file in `jobs/`, with the extra Spark properties `conf`."""
    conf = {f"spark.{role}.extraJavaOptions": LIGHT_JVM for role in ("driver", "executor")} | (conf or {})
    properties = [argument for key, value in conf.items() for argument in ("--conf", f"{key}={value}")]
    script = job if isinstance(job, Path) else ROOT / "jobs" / f"{job}.py"
    command_line = [BIN / "spark-submit", "--master", master, *properties, script, *arguments]
    return subprocess.run(list(map(str, command_line)), capture_output=True, text=True, env=env, timeout=600)


def assert_succeeded(process):
    """Assert that `process` exited with code 0, and return its standard output."""
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout


@dataclass
class ListDataset:
    """An in-memory `PartitionedDataset`, for tests without Spark."""

    blocks: list
    read: object = lambda block: block

    def map(self, function):
        return ListDataset(self.blocks, lambda block: function(self.read(block)))

    def collect(self):
        return [self.read(block) for block in self.blocks]

    def reduce(self, combine):
        return reduce(combine, self.collect())

    def materialize_blocks(self):
        return ListDataset(self.collect())

    def map_items(self, function, items, title=""):
        return [function(item) for item in items]

    def train(self, function):
        return function([partial(self.read, block) for block in self.blocks], ProcessGroup())


def make_targets(events, groups=None):
    """Return the targets of videos v0, v1, ... with one of `events` each. An empty string is background."""
    names = tuple(sorted(set(events) - {""}))
    label_matrix = np.array([[POSITIVE if event == name else NEGATIVE for name in names] for event in events], np.int8)
    examples = (Example(f"v{i}", "r", group=str(groups[i]) if groups else f"v{i}") for i in range(len(events)))
    return Targets(events=names, examples=tuple(examples), label_matrix=label_matrix)


def make_sine_wave(duration_s=2.0, frequency_hz=440, sample_rate=16_000, amplitude=0.3):
    phases = 2 * np.pi * frequency_hz * np.arange(int(duration_s * sample_rate)) / sample_rate
    return (amplitude * np.sin(phases)).astype(np.float32)


def write_wav(path, samples, sample_rate=16_000):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file, wave.open(file, "wb") as output:
        output.setparams((1, 2, sample_rate, 0, "NONE", ""))
        output.writeframes((samples * 32767).astype("<i2").tobytes())
    return path


def write_media(
    path, *tracks, codec="aac", sample_rate=16_000, layout=None, tags=None, default=None, video_duration_s=0, **options
):
    """Write a media file with one audio track per array of shape (channel_count, sample_count), and return `path`.

    Args:
        path: The output file. Its suffix selects the container.
        tracks: The samples of each track. A 1-D array is mono.
        codec: The audio codec.
        sample_rate: The sample rate of every track, in Hz.
        layout: The channel layout; by default mono or stereo.
        tags: The container's metadata.
        default: The index of the track with the default disposition.
        video_duration_s: The duration of a black video stream; 0 omits it.
        options: Passed to `av.open`.
    """
    with av.open(str(path), "w", **options) as container:
        container.metadata.update(tags or {})
        tracks = [np.ascontiguousarray(np.atleast_2d(track), np.float32) for track in tracks]
        layouts = [layout or {1: "mono", 2: "stereo"}[len(track)] for track in tracks]
        streams = [container.add_stream(codec, rate=sample_rate, layout=track_layout) for track_layout in layouts]
        if default is not None:
            streams[default].disposition = av.stream.Disposition.default
        if video_duration_s:
            video_stream = container.add_stream("flv" if str(path).endswith("flv") else "mpeg4", rate=5)
            video_stream.codec_context.width, video_stream.codec_context.height = 64, 48
            for _ in range(5 * video_duration_s):
                container.mux(video_stream.encode(av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), np.uint8))))
            container.mux(video_stream.encode())
        for stream, track, track_layout in zip(streams, tracks, layouts, strict=True):
            for start in range(0, track.shape[1], 1024):
                chunk = track[:, start : start + 1024].T.reshape(1, -1).copy()
                frame = av.AudioFrame.from_ndarray(chunk, "flt", track_layout)
                frame.rate, frame.pts = sample_rate, start
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    return path


def extract_features(path, *, max_hours=12, block_windows=4, **settings):
    """Return the file's `DecodeResult`, whose `result` has its features. Assert that they are finite."""
    consume = partial(extract_audio_features, settings=FeatureSettings(**settings))
    decode_result = decode_audio(Location.parse(path), consume, max_hours=max_hours, block_windows=block_windows)
    if decode_result.result is not None:
        assert np.isfinite(decode_result.result.segments).all()
        assert np.isfinite(decode_result.result.frames).all()
        assert 0 <= decode_result.result.music_ratio <= 1
    return decode_result
