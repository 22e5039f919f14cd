"""Write the format 1 workspace that test_upgrade.py opens, and record the scores that it gives.

Tests import this module, so it follows the current code's names. To regenerate the fixture, run this script as it was
in the commit that added the fixture, with commit 48873a7 on PYTHONPATH. Files written by newer code would test no
upgrade.
"""

import json
import shutil
import tarfile
import wave
from pathlib import Path

import numpy as np

import medspark

EVENTS = ("hum", "whistle")
SETTINGS = {
    "detectors": ["bow", "dnn", "ivector", "mil"],
    "corpus.inner_folds": 2,
    "bow.sdae": {"layers": [8, 4], "epochs": 2, "pretrain_epochs": 1},
    "bow.codebook.words": 6,
    "bow.svr.models": 2,
    "dnn": {"layers": [8, 8], "epochs": 20, "frames": 10},
    "ivector": {"ubm": {"components": 2, "iterations": 2}, "variability": {"rank": 3, "iterations": 2}},
    "mil": {"networks": 2, "width": 4, "steps": 40, "batch": 4},
}


def write_corpus(directory):
    """Write 12 recordings of 1.5 s, their manifest and their labels. Return the recordings' paths."""
    times_s = np.arange(24_000) / 16_000
    manifest, labels, files = ["path,id,size,modified"], ["id,event"], []
    for index in range(12):
        event, frequency_hz = (("hum", 150), ("whistle", 2_000), ("", 0))[index % 3]
        noise = np.random.RandomState(index).normal(0, 0.02, len(times_s))  # this generator's stream is frozen
        samples = noise + 0.3 * np.sin(2 * np.pi * frequency_hz * (1 + index / 40) * times_s)
        file = directory / f"v{index:02}.wav"
        with wave.open(str(file), "wb") as output:
            output.setparams((1, 2, 16_000, 0, "NONE", ""))
            output.writeframes((samples * 32767).astype("<i2").tobytes())
        manifest.append(f"{file.name},{file.stem},{file.stat().st_size},2027-01-01")
        labels.append(f"{file.stem},{event}")
        files.append(file)
    (directory / "manifest.csv").write_text("\n".join(manifest))
    (directory / "labels.csv").write_text("\n".join(labels))
    return files


def get_scores(workspace, files):
    """Return the scores of each kind of query, by video and event."""
    queries = {}
    for detector in ("fused", *SETTINGS["detectors"]):
        queries[f"detect {detector}"] = medspark.detect(files[:3], workspace, detectors=[detector])
        for event in EVENTS:
            queries[f"search {detector} {event}"] = medspark.search(workspace, event=event, detectors=[detector])
    return {
        name: {f"{Path(hit['uri']).stem} {hit['event'] or ''}".strip(): hit["score"] for hit in hits.to_pylist()}
        for name, hits in queries.items()
    }


def clear_owner(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


if __name__ == "__main__":
    fixture_directory, directory = Path(__file__).parent, Path("/tmp/format-1")  # the workspace records this path
    directory.mkdir()
    files, workspace = write_corpus(directory), directory / "workspace"
    medspark.index(directory / "manifest.csv", workspace)
    medspark.train(workspace, labels=directory / "labels.csv", settings=SETTINGS)
    medspark.score(workspace)
    last_run = medspark.export(workspace, out=directory / "all.csv")["last_run"]
    results = {"last_run": last_run, "scores": get_scores(workspace, files)}
    (fixture_directory / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    with tarfile.open(fixture_directory / "workspace.tar.xz", "w:xz") as archive:
        archive.add(workspace, "workspace", filter=clear_owner)
    shutil.rmtree(directory)
