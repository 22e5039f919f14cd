"""Write the format 2 workspace and model file that test_upgrade.py opens, and record the results that they give.

Tests import this module, so it follows the current code's names. To regenerate the fixture, run this script and
format_1/make.py as they were in the commit that added the fixture, with commit 2bd0729 and `tests/` on PYTHONPATH, and
with MEDSPARK_TEST_DATA set. Files written by newer code would test no upgrade.

YAMNet's model is removed from both files; `extract_fixture` restores it.
"""

import json
import os
import shutil
import tarfile
import wave
import zipfile
from pathlib import Path

import numpy as np
from integration.format_1.make import SETTINGS as FORMAT_1_SETTINGS
from integration.format_1.make import clear_owner
from werkzeug.test import Client

import medspark
from medspark.web.app import create_app
from medspark.web.app_state import AppState

FIXTURE_DIRECTORY = Path(__file__).parent
SETTINGS = {**FORMAT_1_SETTINGS, "detectors": ["bow", "dnn", "linear", "mil"], "corpus.folds": 2}
VIDEO_COUNT = 16


def write_corpus(directory):
    """Write 16 recordings of 1.5 s, their manifest, and labels for all but the beeps. Return the recordings' paths."""
    times_s = np.arange(24_000) / 16_000
    manifest, labels, files = ["path,id,size,modified"], ["path,event"], []
    for index in range(VIDEO_COUNT):
        event, frequency_hz = (("hum", 150), ("whistle", 2_000), ("", 0), ("beep", 700))[index % 4]
        noise = np.random.RandomState(index).normal(0, 0.02, len(times_s))  # this generator's stream is frozen
        samples = noise + 0.3 * np.sin(2 * np.pi * frequency_hz * (1 + index / 80) * times_s)
        file = directory / f"v{index:02}.wav"
        with wave.open(str(file), "wb") as output:
            output.setparams((1, 2, 16_000, 0, "NONE", ""))
            output.writeframes((samples * 32767).astype("<i2").tobytes())
        manifest.append(f"{file.name},{file.stem},{file.stat().st_size},2027-01-01")
        labels += [] if event == "beep" else [f"{file.name},{event}"]
        files.append(file)
    (directory / "manifest.csv").write_text("\n".join(manifest))
    (directory / "labels.csv").write_text("\n".join(labels))
    return files


def create_client(workspace):
    return Client(create_app(AppState(workspace, {}), "token"))


def call_api(client, method, path, **request):
    response = client.open(f"/token/api/{path}", method=method, **request)
    assert response.status_code == 200, response.text
    return response.json


def get_reviews(workspace):
    """Return each review's name, kind and verdicts as the page receives them, by key."""
    client, reviews = create_client(workspace), {}
    for entry in call_api(client, "GET", "workspace")["reviews"]:
        review = call_api(client, "GET", f"reviews/{entry['key']}")
        verdicts = sorted([row["id"], row["start_s"], row["end_s"], row["verdict"]] for row in review["verdicts"])
        reviews[entry["key"]] = {"name": review["name"], "kind": review["kind"], "verdicts": verdicts}
    return reviews


def get_scores(workspace, model_file, files):
    """Return the scores and the `detected` flags of each kind of query, by video and event."""
    queries = {
        "detect": medspark.detect(files[:4], workspace),
        "model file": medspark.load_model(model_file).detect(files[:4]),
        "sound": medspark.search(workspace, sound="Sine wave"),
        "like": medspark.search(workspace, like="v03"),
        **{f"event {event}": medspark.search(workspace, event=event) for event in ("beep", "hum", "whistle")},
    }
    return {
        name: {
            f"{Path(hit['uri']).stem} {hit['event'] or ''}".strip(): [hit["score"], hit["detected"]]
            for hit in hits.to_pylist()
        }
        for name, hits in queries.items()
    }


def get_thresholds(workspace):
    model_id = json.loads((workspace / "models" / "current.json").read_text())["model"]
    rankings = json.loads((workspace / "models" / f"{model_id}.json").read_text())["rankings"]
    return {name: ranking["thresholds"] for name, ranking in rankings.items()}


def extract_fixture(directory, yamnet_file):
    """Extract the workspace and the model file into `directory`, with YAMNet's model restored. Return their paths."""
    with tarfile.open(FIXTURE_DIRECTORY / "workspace.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    workspace, model_file = directory / "workspace", directory / "events.medspark"
    (placeholder,) = workspace.rglob("*.tflite")
    shutil.copyfile(yamnet_file, placeholder)
    with zipfile.ZipFile(model_file, "a") as archive:
        archive.write(yamnet_file, "encoder/yamnet.tflite")
    return workspace, model_file


def _write_reviews(workspace, files):
    """Save verdicts in a search of each kind that needs no model. Return the files of the event `beep`."""
    client = create_client(workspace)
    moment = call_api(client, "POST", "moments", json={"id": "v03", "start_s": 0, "end_s": 1.5})["key"]
    sound = call_api(client, "POST", "searches", json={"kind": "sound", "name": "Sine wave"})["key"]
    clip = call_api(client, "POST", "clips?name=upload.wav", data=files[1].read_bytes())["key"]
    for key in (moment, sound):
        call_api(client, "PUT", f"reviews/{key}/name", json={"name": "beep"})
    for key, video_id, end_s, verdict in (
        (moment, "v03", 1.5, "yes"),
        (moment, "v07", 1.5, "yes"),
        (moment, "v02", 1.5, "no"),
        (sound, "v11", 1.5, "yes"),
        (sound, "v15", 0.75, "yes"),
        (clip, "v05", 1.5, "yes"),
    ):
        span = {"id": video_id, "start_s": 0, "end_s": end_s}
        call_api(client, "PUT", f"reviews/{key}/verdict", json={"span": span, "verdict": verdict})
    return [workspace / "reviews" / f"{key}.csv" for key in (moment, sound)]


def _write_fixture(directory):
    files, workspace, model_file = write_corpus(directory), directory / "workspace", directory / "events.medspark"
    shutil.copy(Path(os.environ["MEDSPARK_TEST_DATA"], "yamnet", "yamnet.tflite"), directory)
    medspark.index(directory / "manifest.csv", workspace, encoder=directory / "yamnet.tflite")
    medspark.train(workspace, labels=[directory / "labels.csv", *_write_reviews(workspace, files)], settings=SETTINGS)
    medspark.score(workspace)
    medspark.save_model(workspace, model_file)
    results = {
        "last_run": medspark.export(workspace, out=directory / "all.csv")["last_run"],
        "thresholds": get_thresholds(workspace),
        "reviews": get_reviews(workspace),
        "scores": get_scores(workspace, model_file, files),
    }
    (FIXTURE_DIRECTORY / "results.json").write_text(json.dumps(results) + "\n")

    (yamnet_copy,) = workspace.rglob("*.tflite")
    yamnet_copy.write_bytes(b"")
    with zipfile.ZipFile(model_file) as archive:
        members = {name: archive.read(name) for name in archive.namelist() if not name.endswith(".tflite")}
    with zipfile.ZipFile(model_file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    with tarfile.open(FIXTURE_DIRECTORY / "workspace.tar.xz", "w:xz") as archive:
        for path in (workspace, model_file):
            archive.add(path, path.name, filter=clear_owner)


if __name__ == "__main__":
    output_directory = Path("/tmp/format-2")  # the workspace records this path
    output_directory.mkdir()
    _write_fixture(output_directory)
    shutil.rmtree(output_directory)
