"""Time `index` on several file formats, through the command, spark-submit and Python, and compare with librosa.

    python benchmarks/inputs.py VIDEOS

The files are generated from the audio of the first videos in the directory VIDEOS.
"""

import os
import shutil
import sys
import tempfile
from itertools import cycle
from pathlib import Path

import av
import numpy as np
from index_speed import time_librosa
from timing import ROOT, build_parser, load_waveform, measure_command, measure_medspark

from medspark.cli import display
from medspark.core.arrays import Array

SAMPLE_RATE, SOURCE_COUNT = 48_000, 20
INPUT_SETS = {
    "5 s WAVs": ("wav", "pcm_s16le", "mono", {5: 1000}),
    "hour-long MP3s": ("mp3", "mp3", "stereo", {3600: 2}),
    "Opus in WebM": ("webm", "libopus", "stereo", {30: 200}),
    "5.1 AAC in MP4": ("mp4", "aac", "5.1", {30: 200}),
    "skewed MP3s": ("mp3", "mp3", "stereo", {10: 200, 60: 20, 600: 2, 3600: 1}),
    "four short WAVs": ("wav", "pcm_s16le", "mono", {5: 4}),
}
"""The extension, the codec, the channel layout, and the file count by duration in seconds."""


def write_audio_file(path: Path, waveform: Array, codec: str, layout: str, duration_s: int) -> None:
    """Encode `waveform`, looped to `duration_s`. A file longer than a minute repeats one minute's packets."""
    with av.open(str(path), "w") as container:
        track = container.add_stream(codec, rate=SAMPLE_RATE, layout=layout)
        assert isinstance(track, av.AudioStream)
        channels = [
            np.resize(waveform, min(duration_s, 60) * SAMPLE_RATE) / (1 + index)
            for index in range(track.codec_context.channels)
        ]
        frame = av.AudioFrame.from_ndarray(np.array(channels), "fltp", layout)
        frame.rate = SAMPLE_RATE
        container.mux(packets := track.encode(frame) + track.encode())
    if duration_s > 60:
        path.write_bytes(b"".join(map(bytes, packets)) * (duration_s // 60))


def main(videos: Path, scratch_directory: Path) -> None:
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    waveforms = [
        waveform
        for path in sorted(videos.iterdir())[:SOURCE_COUNT]
        if len(waveform := load_waveform(path, SAMPLE_RATE))
    ]
    rows = []
    for set_index, (set_name, (extension, codec, layout, counts_by_duration)) in enumerate(INPUT_SETS.items()):
        (directory := scratch_directory / str(set_index)).mkdir()
        for duration_s, file_count in counts_by_duration.items():
            paths = [directory / f"{duration_s}-{copy_index}.{extension}" for copy_index in range(file_count)]
            for path, waveform in zip(paths, waveforms, strict=False):
                write_audio_file(path, waveform, codec, layout, duration_s)
            for path, original in zip(paths[len(waveforms) :], cycle(paths)):
                shutil.copy(original, path)
        command = measure_medspark("index", directory, "-w", scratch_directory / f"{set_index}-command")
        submitted = measure_command(
            "spark-submit", ROOT / "jobs" / "index.py", directory, "-w", scratch_directory / f"{set_index}-submit"
        )
        program = "import medspark, sys; medspark.index(*sys.argv[1:])"
        python = measure_command(sys.executable, "-c", program, directory, scratch_directory / f"{set_index}-python")
        times = [measurement.seconds for measurement in (command, submitted, python)]
        rows.append(
            [set_name, sum(counts_by_duration.values()), command.result["hours"], *times, time_librosa(directory)]
        )
        print(*rows[-1], file=sys.stderr, flush=True)
        shutil.rmtree(directory)
    print(
        *display.format_table(
            ["input", "files", "hours", "command s", "spark-submit s", "Python s", "librosa s"], rows
        ),
        sep="\n",
    )


if __name__ == "__main__":
    arguments = build_parser(__doc__, "videos").parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(arguments.videos, Path(temporary_directory))
