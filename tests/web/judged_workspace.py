"""A workspace with real features, the page's routes and training's label resolution, all without a JVM.

Index rows are committed directly, as `index` would commit them. `test_verdict_training.py` uses the real commands.
"""

import tempfile
from functools import cache
from itertools import chain, count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from support import extract_features, make_sine_wave, write_wav
from werkzeug.test import Client

from medspark.features.video_descriptor import compute_summary
from medspark.indexing.moment_rows import WindowReader, fit_moment_projection
from medspark.inputs.labels.matching import match_labels_to_videos, report_unmatched
from medspark.inputs.labels.reading import read_labels
from medspark.inputs.labels.targets import POSITIVE, build_targets
from medspark.training.label_merging import merge_with_model_labels
from medspark.web.app import create_app
from medspark.web.app_state import AppState
from medspark.web.query import SearchRequest
from medspark.workspace import moments_table
from medspark.workspace.index_table import build_has_features_mask
from medspark.workspace.model_labels import save_labels
from medspark.workspace.models import LabelledVideoIds, ModelRecord, save_model, set_current_model
from medspark.workspace.workspace import Workspace

DURATION_S = 2.0
_MTIMES = count(1)


@cache
def get_features(audio_id):
    """Return the index columns of a noisy tone, whose pitch and noise are determined by the integer `audio_id`."""
    samples = make_sine_wave(DURATION_S, 200 + 130 * audio_id) + np.random.default_rng(audio_id).normal(0, 0.02, 32_000)
    with tempfile.TemporaryDirectory() as directory:
        features = extract_features(write_wav(Path(directory, "audio.wav"), samples)).result
    summary = compute_summary(features.segments).tobytes()
    return {"summary": summary, "segments": features.segments.ravel(), "frames": features.frames.ravel()}


class ReviewHarness:
    """A video is identified by its path relative to `media/`, and its audio by an integer `audio_id`."""

    def __init__(self, directory, videos=(), options=None):
        self.directory, self.root = directory, directory / "ws"
        self.rows, self.audio_ids = {}, {}
        Workspace.open(self.root, create=True)
        self.start_server(options)
        self.index_videos(dict(videos))

    def start_server(self, options=None):
        self.app_state = AppState(self.root, options or {})
        self.workspace = self.app_state.workspace
        self.client = Client(create_app(self.app_state, "token"))

    def move_workspace(self, name):
        self.root = self.root.rename(self.directory / name)
        self.start_server()

    def get_id(self, name):
        return (self.directory / "media" / name).as_uri()

    def get_name(self, video_id):
        return video_id.removeprefix(self.get_id("") + "/")

    def index_videos(self, videos, **columns):
        """Add or overwrite videos. Each gets a new mtime and the same size."""
        for name, audio_id in videos.items():
            self.audio_ids[name] = audio_id
            self.rows[name] = {
                "revision": f"64044:{next(_MTIMES)} decoder=2",
                "status": "ok",
                "duration_s": DURATION_S,
                "music_ratio": 0.0,
                **get_features(audio_id),
                **columns,
            }
        self.commit_rows()

    def prune_videos(self, *names):
        for name in names:
            del self.rows[name], self.audio_ids[name]
        self.commit_rows()

    def move_videos(self, new_names):
        self.rows = {new_names.get(name, name): row for name, row in self.rows.items()}
        self.audio_ids = {new_names.get(name, name): audio_id for name, audio_id in self.audio_ids.items()}
        self.commit_rows()

    def commit_rows(self):
        self.workspace.prepare_index_update()
        table = self.workspace.index
        rows = [{"id": self.get_id(name), "uri": self.get_id(name), **row} for name, row in self.rows.items()]
        snapshot = table.load_snapshot(create=True)
        table.commit_files(
            snapshot, table.write([pa.Table.from_pylist(rows, table.schema)] if rows else []), snapshot.files
        )

    def store_moments(self):
        """Build the moment index for the current rows, as `index` would. A search by clip or by moment needs it."""
        index, total_duration_s = self.workspace.index, len(self.rows) * DURATION_S
        index_snapshot, reader = index.load_snapshot(), WindowReader(index=index, total_duration_s=total_duration_s)
        projection = fit_moment_projection(chain.from_iterable(map(reader.sample_blocks, index_snapshot.files)))
        record = moments_table.start_table(self.workspace, projection, None, total_duration_s)
        table = moments_table.open_record_table(self.workspace, record)
        rows = (
            reader.compute_rows(projection, file, build_has_features_mask(index.read_columns(file, ["status"])))
            for file in index_snapshot.files
        )
        snapshot = table.load_snapshot(create=True)
        table.commit_files(snapshot, table.write(chain.from_iterable(rows)), snapshot.files)
        moments_table.set_current_record(self.workspace, record, index_snapshot.version)

    def call_api(self, method, path, body=None, expected_status=200):
        response = self.client.open(f"/token/api/{path}", method=method, json=body)
        assert response.status_code == expected_status, response.text
        return response.json

    def open_search(self, title):
        """Open a search by a sound's name, without running it."""
        return self.app_state.reviews.open_review(SearchRequest(kind="sound", title=title), []).key

    def open_moment(self, name):
        self.store_moments()
        return self.call_api("POST", "moments", {"id": self.get_id(name), "start_s": 0, "end_s": DURATION_S})["key"]

    def save_verdict(self, key, name, verdict, span=(0, DURATION_S)):
        body = {"span": {"id": self.get_id(name), "start_s": span[0], "end_s": span[1]}, "verdict": verdict}
        self.call_api("PUT", f"reviews/{key}/verdict", body)

    def get_file(self, key):
        return self.root / "reviews" / f"{key}.csv"

    def get_shown_verdicts(self, key):
        """Return the page's verdicts as (video name, verdict), in the order that Undo reverses."""
        return [
            (self.get_name(row["id"]), row["verdict"]) for row in self.call_api("GET", f"reviews/{key}")["verdicts"]
        ]

    def write_labels(self, text, name="labels.csv"):
        file = self.directory / name
        file.write_text(f"path,event\n{text}".replace("media/", f"{self.directory}/media/"))
        return file

    def train_model(self, *files):
        """Resolve and store the labels as `train --add` does, and fit nothing. Return the `Targets`."""
        labels = merge_with_model_labels(self.workspace, read_labels(list(files)), list(files))
        rows = self.workspace.index.to_dataset().to_table(["id", "uri", "revision", "duration_s"]).to_pylist()
        matched_videos = match_labels_to_videos(labels, rows)
        report_unmatched(labels, matched_videos)
        targets = build_targets(labels, matched_videos)
        self.model = ModelRecord(
            events=list(targets.events),
            fits={},
            settings={},
            encoder=None,
            prior=0.01,
            rankings={"fused": {"weights": {}, "biases": [], "thresholds": []}},
        )
        labelled = LabelledVideoIds(sorted({example.id for example in targets.examples}), {}, [], 0)
        save_labels(self.workspace, self.model, labels)
        save_model(self.workspace, self.model, labelled)
        set_current_model(self.workspace, self.model)
        self.labels, self.matched_videos = labels, matched_videos
        return targets

    def train_positives(self, *files):
        """Train, and return the names of each event's positive videos."""
        targets = self.train_model(*files)
        return {
            event: {self.get_name(example.id) for example in targets.select_examples(column == POSITIVE).examples}
            for event, column in zip(targets.events, targets.label_matrix.T, strict=True)
        }

    def find_text(self, text):
        """Return the names of the files in `reviews/` and `models/` whose name or content has `text`."""
        files = [file for name in ("reviews", "models") for file in (self.root / name).rglob("*") if file.is_file()]
        return [
            file.name
            for file in files
            if text
            in f"{file.name} {pq.read_table(file).to_pylist() if file.suffix == '.parquet' else file.read_bytes()}"
        ]
