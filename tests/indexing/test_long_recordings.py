"""Peak memory use when a long recording is indexed."""

import json
import subprocess
import sys

import numpy as np
from support import make_sine_wave, write_wav

SCRIPT = """
import json, re, sys, psutil, pyarrow as pa
from medspark.inputs.settings import IndexSettings
from medspark.indexing.task import index_videos
from medspark.workspace.index_table import read_videos
from medspark.workspace.workspace import Workspace

workspace = Workspace.open(sys.argv[1], create=True)
for path in sys.argv[2:]:
    videos = pa.table({"id": ["v"], "uri": [path], "revision": ["r"], "attempts": [1]})
    (file,) = index_videos(workspace, IndexSettings(), "", None, videos).files
    (video,) = read_videos(workspace.index, file, ["segments", "frames"], pa.array([True]))
    starts = range(0, int(video.duration_s), 600)
    frame_count = sum(len(video.slice_time(start, start + 600).arrays["frames"]) for start in starts)
    processes = [psutil.Process(), *psutil.Process().children()]
    statuses = [open(f"/proc/{process.pid}/status").read() for process in processes]
    print(json.dumps([frame_count, [1024 * int(re.search(r"VmHWM:\\s*(\\d+)", text)[1]) for text in statuses]]))
"""


def test_peak_memory_stays_under_one_gigabyte_for_twelve_hours(tmp_path):
    """Twelve hours take too long for the suite, so the peaks are extrapolated from 2 s and from 2.1 hours."""
    noise = np.random.default_rng(0).standard_normal(7560 * 4000, np.float32) / 10
    files = [
        write_wav(tmp_path / "short.wav", make_sine_wave()),
        write_wav(tmp_path / "long.wav", noise, sample_rate=4000),
    ]
    lines = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path / "ws", *files]).splitlines()
    (_, short_peaks), (frame_count, long_peaks) = map(json.loads, lines)
    assert frame_count == 756_000
    assert len(long_peaks) == 2  # The task's process and its decoder process.
    for short_peak, long_peak in zip(short_peaks, long_peaks, strict=True):
        assert short_peak < long_peak < short_peak + (1e9 - short_peak) * 2.1 / 12
