"""Stored keys and hashes. A failure here means that existing workspaces no longer open: fix the code, not the test."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from medspark.features import context
from medspark.features.context.projection import Projection
from medspark.inputs.labels.label import Label, VideoReference
from medspark.inputs.labels.targets import Example
from medspark.web.query import SearchRequest, VideoSpan
from medspark.web.reviews import _iter_keys
from medspark.workspace import models, moments_table
from medspark.workspace.model_labels import StoredLabel, get_labels_file, read_stored_labels, write_stored_labels
from medspark.workspace.reviews import Review, ReviewStore
from medspark.workspace.safetensors_io import load_state
from medspark.workspace.workspace import Workspace

RANKING = {"weights": {"linear": 1}, "scales": [1, 2], "biases": [3, 4], "priors": [0.1, 0.2], "thresholds": [0.3, 0.4]}
FORECAST = {
    "precision": 0.8,
    "recall": 0.7,
    "precision_interval": [0.6, 0.9],
    "recall_interval": [0.5, 0.8],
    "detections": 12,
    "advice": None,
}
MODEL_ID = "9f58c67a1aeb825e"
MODEL = {
    "events": ["dog", "siren"],
    "fits": {"linear": "linear-0"},
    "settings": {"linear": {}},
    "encoder": "yamnet",
    "prior": 0.1,
    "rankings": {"linear": RANKING},
    "window_s": 30,
    "trained_at": "2027-01-01T00:00:00+00:00",
    "collection_size": 40,
    "forecasts": [FORECAST, None],
    "training_settings": {"seed": 0},
    "output_indices": [0, 2],
}
PROJECTION = Projection(mean=np.zeros(2), scale=np.ones(2), limit=np.full(2, 2.0), matrix=np.eye(2))


@pytest.fixture
def workspace(tmp_path):
    return Workspace.open(tmp_path / "workspace", create=True)


@pytest.fixture
def model(workspace):
    (workspace.root / "models" / "0000000000000000.json").write_json(MODEL)
    return models.load_model(workspace, "0000000000000000")


def read_json(workspace, path):
    return json.loads(Path(str(workspace.root), path).read_text())


def test_workspace_record_keys(workspace):
    features = {"music_segments": "spread", "music_verdict": 0.5, "encoder": None}
    assert read_json(workspace, "workspace.json") == {"format": 3, "features": features}


def test_model_keys_and_id(workspace, model):
    labelled = models.LabelledVideoIds(["a"], {"dog": ["b"]}, [1, 2], 3, {"dog": {"c": [(1.0, 2.0)]}})
    models.save_model(workspace, model, labelled)
    models.set_current_model(workspace, model)
    models.set_served_model(workspace, model, 7)
    assert read_json(workspace, f"models/{MODEL_ID}.json") == MODEL
    assert read_json(workspace, f"models/{MODEL_ID}.labelled.json") == {
        "for_all": ["a"],
        "by_event": {"dog": ["b"]},
        "positives": [1, 2],
        "background": 3,
        "stretches": {"dog": {"c": [[1, 2]]}},
    }
    assert models.load_labelled(workspace, model) == labelled
    assert read_json(workspace, "models/current.json") == {"model": MODEL_ID}
    assert read_json(workspace, "models/served.json") == {"model": MODEL_ID, "index_version": 7}


def test_stored_label_columns(workspace, model):
    reference = VideoReference("b.mp4", "file:///b.mp4", "1:1", "signature")
    values = ["row 2", "a.mp4", "a", "dog", "test", "1", "g", 1.0, 2.5, workspace.root, "near", True, 3, ("x",), False]
    stored_label = StoredLabel(Label(*values, "", reference, "dog-0"), "c.mp4")
    write_stored_labels(workspace, model, [stored_label])
    assert pq.read_table(str(get_labels_file(workspace, model))).to_pylist() == [
        {"where": "row 2", "path": "a.mp4", "id": "a", "event": "dog", "split": "test", "fold": "1", "group": "g"}
        | {"start_s": 1, "end_s": 2.5, "folder": workspace.root.uri, "relation": "near", "is_verdict": True}
        | {"layer": 3, "other_names": ["x"], "is_youtube_segment": False, "review_key": "dog-0", "trained_id": "c.mp4"}
        | {"video_id": "b.mp4", "video_uri": "file:///b.mp4", "video_revision": "1:1", "audio_signature": "signature"}
    ]
    assert read_stored_labels(workspace, model) == ([stored_label], False)


def test_moments_record_and_projection_keys(workspace):
    record = moments_table.start_table(workspace, PROJECTION, "yamnet", 60.0)
    assert read_json(workspace, "moments/next.json") == {
        "id": record.id,
        "encoder": "yamnet",
        "seconds": 60,
        "index_version": -1,
        "current_since": "",
        "row_count": None,
        "features_version": 1,
    }
    arrays, _ = load_state(workspace.root / "moments" / record.id / "_projection.safetensors")
    expected = {"mean": [0, 0], "scale": [1, 1], "limit": [2, 2], "matrix": [[1, 0], [0, 1]]}
    assert {key: array.tolist() for key, array in arrays.items()} == expected


def test_context_version_invalidates_moment_index(workspace, monkeypatch):
    old_record = moments_table.start_table(workspace, PROJECTION, None, 60.0)
    monkeypatch.setattr(context, "VERSION", context.VERSION + 1)
    assert not old_record.has_current_features
    new_record = moments_table.start_table(workspace, PROJECTION, None, 60.0)
    assert moments_table.load_record(workspace, "next").has_current_features
    assert new_record.id != old_record.id
    assert moments_table.read_projection(moments_table.open_record_table(workspace, new_record)).matrix.shape == (2, 2)


def test_review_keys_and_file_name(workspace):
    query = SearchRequest(kind="moment", title="a.mp4", moment=VideoSpan(id="a.mp4", start_s=1, end_s=2.5))
    key, source = next(_iter_keys(query)), VideoReference("a.mp4", "file:///a.mp4", "1:1", "signature")
    with ReviewStore(workspace).update_reviews() as reviews:
        reviews[key] = Review(key=key, name="dog", query=query.model_dump(exclude_none=True), source=source)
    assert read_json(workspace, "reviews/searches.json") == {
        "a-mp4-ccd8356f": {
            "name": "dog",
            "query": {"kind": "moment", "title": "a.mp4", "moment": {"id": "a.mp4", "start_s": 1, "end_s": 2.5}},
            "source": {"id": "a.mp4", "uri": "file:///a.mp4", "revision": "1:1", "signature": "signature"},
        }
    }
    assert ReviewStore(workspace).load_reviews()[key].source == source


def test_example_key():
    assert Example("a.mp4", "1:1", 1.0, 2.5).key == 1676356686827819577


@pytest.mark.parametrize(
    ("fixture_name", "model_id"), [("format_1", "381c0b9932246844"), ("format_2", "b0773cf552c62f3e")]
)
def test_released_records_parse(tmp_path, fixture_name, model_id):
    with tarfile.open(Path(__file__).parents[1] / "integration" / fixture_name / "workspace.tar.xz") as archive:
        archive.extractall(tmp_path)
    workspace = Workspace.open(tmp_path / "workspace")
    model = models.load_current_model(workspace)
    assert model.id == model_id
    assert model.rankings == read_json(workspace, f"models/{model_id}.json")["rankings"]
    assert len(models.load_labelled(workspace, model).positive_counts) == len(model.events)
    if fixture_name == "format_2":
        assert moments_table.load_record(workspace, "current").features_version == 1
