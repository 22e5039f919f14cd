"""Split directories, Label Studio's exports, Kinetics' tables, and the spelling of `--event`."""

import csv
import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from medspark.core.errors import UserError
from medspark.inputs.labels.matching import match_labels_to_videos
from medspark.inputs.labels.reading import read_labels
from medspark.inputs.labels.targets import build_targets
from medspark.scoring.model_selection import get_event_index

DOG_REGION = {"start": 40, "end": 45.5, "channel": 0, "labels": ["dog"]}


def create_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("content")


def write_csv(path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def read_regions(path):
    return [(label.path, label.event, label.start_s, label.end_s) for label in read_labels(path)]


@pytest.mark.parametrize(
    "expected",
    [
        {"train/dog/a.wav": ("dog", "train"), "test/dog/x/b.wav": ("dog", "test"), "test/c.wav": None},
        {"Training/train/a.wav": ("train", "train"), "val/train/b.wav": ("train", "test")},
        {"train/dog/a.wav": ("dog", "train"), "valid/dog/b.wav": ("dog", "train"), "test/dog/c.wav": ("dog", "test")},
        {"train_set/dog/a.wav": ("dog", "train"), "eval/dog/b.wav": ("dog", "test"), "background/c.wav": ("", "")},
        {"dog/train/a.wav": ("dog", "train"), "dog/test/b.wav": ("dog", "test"), "cat/c.wav": ("cat", "")},
        {"train/2019/a.wav": ("train", ""), "car/2019/b.wav": ("car", "")},
        {"dog/GOPR1.MP4": ("dog", ""), "dog/GOPR1.LRV": None, "#recycle/b.wav": None},
    ],
)
def test_directory_labels_separate_splits_from_events(tmp_path, expected):
    create_files(tmp_path, expected)
    actual = {label.path: (label.event, label.split) for label in read_labels(tmp_path)}
    assert actual == {(tmp_path / name).as_uri(): value for name, value in expected.items() if value}


def test_sibling_label_directories_are_splits(tmp_path):
    create_files(tmp_path, ["train/dog/a.wav", "test/dog/b.wav"])
    assert [label.split for label in read_labels([tmp_path / "train", tmp_path / "test"])] == ["train", "test"]
    assert read_labels(tmp_path / "test")[0].split == ""


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/a.wav", "test/b.wav"], "only split directories"),
        (["train/dog/a.wav", "test/dog/b.wav", "extra/dog/c.wav"], "'extra' is not a known split"),
    ],
)
def test_ambiguous_split_directories_are_rejected(tmp_path, names, message):
    create_files(tmp_path, names)
    with pytest.raises(UserError, match=message):
        read_labels(tmp_path)


def test_labelled_symlinks_match_their_target(tmp_path):
    create_files(tmp_path, ["videos/a.wav"])
    for event in ("dog", "rain"):
        (tmp_path / "labels" / event).mkdir(parents=True)
        (tmp_path / "labels" / event / "1.wav").symlink_to(tmp_path / "videos/a.wav")
    video = dict.fromkeys(("id", "uri"), (tmp_path / "videos/a.wav").as_uri())
    assert match_labels_to_videos(read_labels(tmp_path / "labels"), [video]) == [video, video]
    table = write_csv(tmp_path / "labels.csv", [("path", "event"), ("labels/dog/1.wav", "dog")])
    assert match_labels_to_videos(read_labels(table), [video]) == [video]


def test_label_studio_csv_gives_a_label_per_region(tmp_path):
    rows = [
        ("annotation_id", "annotator", "audio", "id", "label", "lead_time"),
        (1, 1, "a.wav", 1, json.dumps([DOG_REGION, {"start": -0.01, "end": 2, "labels": ["rain", "dog"]}]), 3.5),
        (2, 1, "b.wav", 2, json.dumps({"choices": ["rain", "wind"]}), 3.5),
        (3, 1, "background.wav", 3, "", 3.5),
        ("", "", "not_annotated.wav", 4, "", ""),
    ]
    assert read_regions(write_csv(tmp_path / "export.csv", rows)) == [
        *(("a.wav", "dog", 40, 45.5), ("a.wav", "rain", 0, 2), ("a.wav", "dog", 0, 2)),
        *(("b.wav", "rain", None, None), ("b.wav", "wind", None, None), ("background.wav", "", None, None)),
    ]


def test_label_studio_json_formats_give_the_same_labels(tmp_path):
    results = [
        {"id": "r", "value": DOG_REGION},
        {"id": "r", "value": {"start": 40, "end": 45.5, "choices": ["loud"]}},
        {"id": "t", "value": {"text": ["a transcript"]}},
    ]
    annotations = {
        "a.wav": [{"result": results}],
        "b.wav": [{"result": []}],
        "skipped.wav": [{"result": [], "was_cancelled": True}],
        "not_annotated.wav": [],
    }
    full_tasks = [{"data": {"audio": name}, "annotations": items} for name, items in annotations.items()]
    minimal_tasks = [
        {"audio": "a.wav", "id": 1, "annotation_id": 1, "sounds": [DOG_REGION]},
        {"audio": "b.wav", "id": 2, "annotation_id": 2},
        {"audio": "not_annotated.wav", "id": 3},
    ]
    for tasks in (full_tasks, minimal_tasks):
        (tmp_path / "export.json").write_text(json.dumps(tasks))
        assert read_regions(tmp_path / "export.json") == [("a.wav", "dog", 40, 45.5), ("b.wav", "", None, None)]


@pytest.mark.parametrize("url", ["/data/upload/3/0a1b2c3d-my_dog.wav", "/data/local-files/?d=v/my%20dog.wav"])
def test_label_studio_urls_match_indexed_files(tmp_path, url):
    labels = read_labels(write_csv(tmp_path / "export.csv", [("audio", "label"), (url, json.dumps([DOG_REGION]))]))
    video = {"id": "x", "uri": "file:///v/my%20dog.wav"}
    assert match_labels_to_videos(labels, [video]) == [video]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ('[{"start": 40, "end"', "line 2: the label cell is not valid JSON"),
        ('[{"start": 40, "labels": ["dog"]}]', "`end` is null"),
        ('[{"start": 5, "end": 4, "labels": ["dog"]}]', "must come after"),
        ('[{"ranges": [{"start": 3, "end": 9}], "timelinelabels": ["dog"]}]', "video frames"),
    ],
)
def test_invalid_label_studio_cell_is_rejected(tmp_path, cell, message):
    with pytest.raises(UserError, match=message):
        read_labels(write_csv(tmp_path / "export.csv", [("audio", "label"), ("a.wav", cell)]))


@given(st.lists(st.tuples(st.integers(0, 10**7), st.integers(1, 10**5)), min_size=1, max_size=4))
def test_label_studio_times_round_trip(tmp_path, spans_ms):
    spans = [(start_ms / 1000, (start_ms + length_ms) / 1000) for start_ms, length_ms in spans_ms]
    cell = json.dumps([{"start": start, "end": end, "labels": ["dog"]} for start, end in spans])
    regions = read_regions(write_csv(tmp_path / "export.csv", [("audio", "label"), ("a.wav", cell)]))
    assert regions == [("a.wav", "dog", *span) for span in spans]


@pytest.mark.parametrize(
    ("name", "duration_s", "expected"), [("abcdefghijk", 300, (40, 50)), ("abcdefghijk_000040_000050", 10, (0, None))]
)
def test_kinetics_times_apply_to_whole_videos_only(tmp_path, name, duration_s, expected):
    rows = [("label", "youtube_id", "time_start", "time_end", "split"), ("dog", "abcdefghijk", 40, 50, "train")]
    labels = read_labels(write_csv(tmp_path / "train.csv", rows))
    video = {"id": "x", "uri": f"file:///v/{name}.mp4", "revision": "r", "duration_s": duration_s}
    (example,) = build_targets(labels, match_labels_to_videos(labels, [video])).examples
    assert (example.start_s, example.end_s) == expected


@pytest.mark.parametrize("header", ["segment_start,segment_end", "start_s,time_end_ms"])
def test_ignored_time_column_gives_a_warning(tmp_path, caplog, header):
    (tmp_path / "labels.csv").write_text(f"path,event,{header}\na.wav,dog,1,2\n")
    read_labels(tmp_path / "labels.csv")
    assert f"'{header.split(',')[1]}' is ignored" in caplog.text


def test_oversized_time_is_rejected(tmp_path):
    with pytest.raises(UserError, match="line 2: end_s has 400 characters"):
        read_labels(write_csv(tmp_path / "labels.csv", [("path", "event", "end_s"), ("a.wav", "dog", "9" * 400)]))


def test_unterminated_list_cell_is_one_event(tmp_path):
    cell = "[" + "'a' " * 60 + "x"
    assert read_labels(write_csv(tmp_path / "labels.csv", [("path", "event"), ("a.wav", cell)]))[0].event == cell


def test_get_event_index_ignores_separators_unless_ambiguous():
    model = SimpleNamespace(events=["chopping_wood", "dog bark", "dog_bark"])
    spellings = ("chopping wood", "Chopping-Wood", "dog bark", "Dog_Bark")
    assert [get_event_index(model, event) for event in spellings] == [0, 0, 1, 2]
    with pytest.raises(UserError, match="ambiguous: it matches 'dog bark', 'dog_bark'"):
        get_event_index(model, "dog-bark")
