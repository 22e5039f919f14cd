import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import medspark
from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.inputs.labels.reading import read_labels
from medspark.inputs.sources.source import open_source


def list_source(source, **options):
    batches = [batch for partition in open_source(source, **options).partitions for batch in partition()]
    rows = pa.concat_tables(batch.videos for batch in batches).sort_by("uri").to_pylist()
    return rows, sum(batch.non_media_count for batch in batches)


def list_relative_paths(source, root, **options):
    return [os.path.relpath(Location.parse(row["uri"]).path, root) for row in list_source(source, **options)[0]]


@pytest.fixture
def source_tree(tmp_path):
    for name in ("a.mp4", "_b.MOV", "notes.TXT", ".DS_Store", "._a.mp4", "x [1]/c.mp4", "x [1]/y/d.wav", "ws/e.mp4"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("content")
    (tmp_path / "x [1]" / "y" / "loop").symlink_to(tmp_path)
    return tmp_path


def test_directory_source_lists_media_files(source_tree):
    assert list_relative_paths(source_tree, source_tree, excluded_directory=Location.parse(source_tree / "ws")) == [
        "_b.MOV",
        "a.mp4",
        "x [1]/c.mp4",
        "x [1]/y/d.wav",
    ]
    assert list_source(source_tree)[1] == 3


def test_directory_source_is_partitioned_by_subdirectory(tmp_path):
    for index in range(100):
        (tmp_path / f"{index}/in").mkdir(parents=True)
        (tmp_path / f"{index}/in/a.mp4").touch()
    assert len(open_source(tmp_path).partitions) > 50
    assert len(set(list_relative_paths(tmp_path, tmp_path))) == len(list_source(tmp_path)[0]) == 100


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.mp4", ["a.mp4"]),
        ("**/*.mp4", ["a.mp4", "ws/e.mp4", "x [1]/c.mp4"]),
        ("x [1]/*/*.wav", ["x [1]/y/d.wav"]),
        ("a.mp4", ["a.mp4"]),
    ],
)
def test_glob_source_lists_matching_files(source_tree, pattern, expected):
    assert list_relative_paths(source_tree / pattern, source_tree) == expected


def test_manifest_rows_equal_directory_rows(source_tree):
    (source_tree / "list.csv").write_text("Path;ID\na.mp4;\nx [1]\\c.mp4;007\nphoto.jpeg;\nphoto.JPG;\nabsent.mp4;\n")
    (present, absent, with_id), non_media_count = list_source(source_tree / "list.csv")
    assert present in list_source(source_tree)[0]
    assert (with_id["id"], with_id["size"], absent["revision"], non_media_count) == ("007", 7, "missing", 2)


def test_manifest_size_and_modified_define_revision(source_tree):
    pq.write_table(
        pa.table({"path": ["absent.mp4"], "size": [12], "modified": ["today"], "id": [5]}), source_tree / "m.parquet"
    )
    (row,), _ = list_source(source_tree / "m.parquet")
    assert (row["id"], row["revision"]) == ("5", "12:today")


@pytest.mark.parametrize(
    ("name", "message"), [("absent", "no such folder"), ("*.avi", "has no videos"), ("notes.TXT", "needs a header")]
)
def test_open_source_rejects_path_without_videos(source_tree, name, message):
    with pytest.raises(UserError, match=message):
        open_source(source_tree / name)


@given(st.binary(min_size=1, max_size=20).filter(lambda name: not {0, *b"/."} & set(name)))
def test_location_round_trips_any_file_name(name):
    location = Location.parse("/videos/" + os.fsdecode(name))
    assert location.uri.isascii()
    assert Location.parse(location.uri) == location


def test_location_normalises_s3a_to_s3():
    assert Location.parse("s3a://bucket/a b.mp4").uri == "s3://bucket/a b.mp4"


@pytest.mark.parametrize("size", ["1234567", "1234567.0", "1,234,567", "1.234.567", "1 234 567", "1.234567E+06"])
def test_manifest_parses_spreadsheet_number_formats(tmp_path, size):
    (tmp_path / "list.csv").write_text(f"path;size;modified\na.mp4;{size};1\n")
    assert list_source(tmp_path / "list.csv")[0][0]["revision"] == "1234567:1"


@pytest.mark.parametrize("suffix", ["description", "en.ttml", "en.srv3", "mp4.ytdl", "en.json3", "mp4.part-Frag12"])
def test_directory_source_omits_downloader_sidecars(tmp_path, suffix):
    for name in ("talk [x1].mp4", f"talk [x1].{suffix}"):
        (tmp_path / name).write_text("content")
    assert list_relative_paths(tmp_path, tmp_path) == ["talk [x1].mp4"]


def test_list_and_arrow_rows_equal_directory_rows(source_tree, monkeypatch):
    monkeypatch.chdir(source_tree)
    unusual_paths = [source_tree / os.fsdecode(b"\xff.mp4"), source_tree / "a space.mp4 "]
    for path in unusual_paths:
        path.touch()
    directory_rows = list_source(source_tree)[0]
    paths = [source_tree / "a.mp4", "x [1]/c.mp4", f"file:{source_tree}/_b.MOV", "notes.TXT", *unusual_paths]
    rows, non_media_count = list_source(paths)
    assert ([row in directory_rows for row in rows], non_media_count) == ([True] * 5, 1)
    table = pa.table({"Path": ["c.mp4", None], "ID": [7, None], "other": [[1], [2]]})
    (row,), _ = list_source(table, media_root=source_tree / "x [1]")
    assert (row["id"], row["size"]) == ("7", 7)
    assert list_relative_paths(paths, source_tree, only=pa.table({"path": ["c.mp4"]})) == ["x [1]/c.mp4"]


def test_pandas_table_is_accepted_as_source_and_labels(source_tree):
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame(
        {"path": [source_tree / "a.mp4", source_tree / "_b.MOV"], "event": ["dog", None], 3: [object()] * 2}
    )
    table = table.set_axis(pandas.Index([5, 6], name="id"))
    assert [row["id"] for row in list_source(table)[0]] == ["6", "5"]
    assert list_relative_paths(table["path"], source_tree) == ["_b.MOV", "a.mp4"]
    assert [(label.id, label.event) for label in read_labels(table)] == [("5", "dog"), ("6", "")]
    with pytest.raises(medspark.UserError, match=r"prune.*only"):
        medspark.index(source_tree, source_tree / "ws", only=table, prune=True)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "has no videos"),
        (7, "The source must be a path"),
        ([1, 2], "The source must be a path"),
        (pa.table({"url": ["a.mp4"]}), "The source table needs a header with a column 'path'; it starts with 'url'"),
        (pa.table({"path": [["a.mp4"]]}), "cannot be read as a table"),
    ],
)
def test_open_source_rejects_invalid_table(source, message):
    with pytest.raises(UserError, match=message):
        open_source(source)


def test_arrow_labels_equal_csv_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "labels.csv").write_text("file,label,onset,offset\na.mp4,dog,1.5,3\nb.mp4,,,\n")
    table = pa.table({"file": ["a.mp4", "b.mp4"], "Label": ["dog", None], "onset": [1.5, None], "offset": [3, None]})
    from_file, from_table = (read_labels(["labels.csv", second])[2:] for second in ("labels.csv", table))
    assert [vars(label) | {"source_position": ""} for label in from_table] == [
        vars(label) | {"source_position": ""} for label in from_file
    ]
    with pytest.raises(UserError, match="Labels table, line 1: offset must come after"):
        read_labels(table.set_column(3, "offset", [[1, None]]))


@pytest.mark.parametrize(("name", "message"), [("_temporary", "still being written"), ("_delta_log", "a Delta table")])
def test_open_source_rejects_incomplete_or_delta_dataset(tmp_path, name, message):
    (tmp_path / name).mkdir()
    for directory in (tmp_path, tmp_path / name):
        pq.write_table(pa.table({"path": ["a.mp4"]}), directory / "part-0.parquet")
    with pytest.raises(UserError, match=message):
        open_source(tmp_path)


def test_directory_source_allows_parquet_file_among_videos(source_tree):
    pq.write_table(pa.table({"path": ["a.mp4"]}), source_tree / "0.parquet")
    assert open_source(source_tree).is_directory


def test_directory_source_is_one_partition_when_children_exceed_limit(source_tree, monkeypatch):
    expected_listing = list_source(source_tree)
    monkeypatch.setattr("medspark.inputs.sources.source._MAX_SCANNED_CHILDREN", 3)
    assert (len(open_source(source_tree).partitions), list_source(source_tree)) == (1, expected_listing)
