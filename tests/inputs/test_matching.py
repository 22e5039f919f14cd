"""A label matches its own video or none, and never another video."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from medspark.core.errors import UserError
from medspark.inputs.labels.label import Label
from medspark.inputs.labels.matching import LabelledVideoFilter, match_labels_to_videos
from medspark.inputs.labels.reading import read_labels


def match_paths(rows, paths, ids=None):
    """Return the path of each row's video, or None. A row is a path, or an (id, path) pair."""
    pairs = [("", row) if isinstance(row, str) else row for row in rows]
    labels = [Label(source_position="line 2", id=video_id, path=path) for video_id, path in pairs]
    uris = [f"file://{path}" for path in paths]
    videos = [{"id": video_id, "uri": uri} for video_id, uri in zip(ids or uris, uris, strict=True)]
    return [video and video["uri"].removeprefix("file://") for video in match_labels_to_videos(labels, videos)]


@given(
    files=st.sets(st.tuples(st.sampled_from(["2019", "2023", "2023/may"]), st.integers(1, 5)), min_size=1),
    labelled=st.lists(st.booleans(), min_size=15, max_size=15),
    deleted=st.lists(st.booleans(), min_size=15, max_size=15),
    label_root=st.sampled_from(["/data", "/mnt/old/disk", "D:\\Videos", "s3://bucket/data"]),
)
def test_matching_never_transfers_label_of_deleted_video(files, labelled, deleted, label_root):
    names = [f"{directory}/MVI_{number}.mp4" for directory, number in sorted(files)]
    indexed_names = {
        "2020/a.mp4",
        "2023/MVI_7.mp4",
        *(name for name, is_deleted in zip(names, deleted, strict=False) if not is_deleted),
    }
    rows = [
        "2020/a.mp4",
        "2019/MVI_7.mp4",
        *(name for name, is_labelled in zip(names, labelled, strict=False) if is_labelled),
    ]
    assert match_paths([f"{label_root}/{row}" for row in rows], sorted(f"/data/{name}" for name in indexed_names)) == [
        f"/data/{row}" if row in indexed_names else None for row in rows
    ]


@pytest.mark.parametrize(
    ("rows", "paths"),
    [
        (["/data/2019/MVI_7.mp4"], []),
        (["/data/2019/MVI_7.mp4", "/data/2019/MVI_8.mp4"], ["/data/2019/unlabelled.mp4"]),
        (["/data/2019/MVI_7.mp4", "/data/2019/MVI_8.mp4", "a", "b", "c"], []),
    ],
)
def test_relocation_requires_more_than_equal_file_names(rows, paths):
    assert match_paths(rows, ["/data/2023/MVI_7.mp4", "/data/2023/MVI_8.mp4", *paths]) == [None] * len(rows)


def test_relocation_resolves_renamed_directory_and_warns(caplog):
    rows = ["/old/a.mp4", "/old/b.mp4", "/old/c.mp4", "/old/d.mp4", "/old/e.mp4"]
    paths = ["/new/a.mp4", "/new/b.mp4", "/new/c.mp4", "/new/d.mp4", "/other/d.mp4", "/other/e.mp4"]
    assert match_paths(rows, paths) == [*paths[:4], None]
    assert "have moved; this one is now /new/a.mp4" in caplog.text


def test_matching_finds_copies_by_name_and_size(tmp_path):
    (tmp_path / "dog").mkdir()
    for name in ("a.mp4", "b.mp4", "c.mp4"):
        (tmp_path / "dog" / name).write_bytes(b"12345")
    sizes = {"2019/a.mp4": 5, "2020/b.mp4": 5, "2020/c.mp4": 6}
    videos = [{"id": name, "uri": f"file:///v/{name}", "revision": f"{size}:1"} for name, size in sizes.items()]
    assert match_labels_to_videos(sorted(read_labels(tmp_path), key=lambda label: label.path), videos) == [
        *videos[:2],
        None,
    ]


@given(
    order=st.permutations([1, 2, 3, 4]), has_manifest=st.booleans(), directory=st.sampled_from(["", "/v/", "/old/v/"])
)
def test_matching_ignores_row_number_ids(order, has_manifest, directory):
    paths = [f"/v/{number}.mp4" for number in range(1, 6)]
    rows = [(str(row), f"{directory}{number}.mp4") for row, number in enumerate([*order, "deleted"], start=1)]
    assert match_paths(rows, paths, list("12345") if has_manifest else None) == [*(f"/v/{n}.mp4" for n in order), None]


def test_matching_ignores_row_number_ids_when_path_is_unmatched():
    paths = ["/v/1.mp4", "/v/2.mp4", "/v/a.mp4"]
    assert match_paths([("1", "x.mp4"), ("2", "y.mp4")], paths, ["1", "2", "3"]) == [None, None]
    assert match_paths([("1", "a.mp4"), ("2", "")], paths) == ["/v/a.mp4", None]
    is_labelled_video = LabelledVideoFilter([Label(source_position="", id="1", path="a.mp4")])
    assert [is_labelled_video({"id": path, "uri": f"file://{path}"}) for path in paths] == [False, False, True]


def test_matching_uses_manifest_id_unless_it_contradicts_path():
    paths, ids = ["/v/x/a.mp4", "/v/y/a.mp4", "/v/b.mp4"], ["cam-1", "cam-2", "cam-3"]
    assert match_paths([("cam-2", "a.mp4"), ("cam-3", "renamed.mp4")], paths, ids) == paths[1:]
    with pytest.raises(UserError, match=r"the id 'cam-1' belongs to /v/x/a\.mp4, but the path names /v/b\.mp4"):
        match_paths([("cam-1", "b.mp4")], paths, ids)


def test_matching_stays_in_table_directory_when_paths_are_relative(tmp_path):
    (tmp_path / "2019").mkdir()
    (tmp_path / "2019" / "labels.csv").write_text("path,event\na.mp4,x\nb.mp4,x\nc.mp4,x\nd.mp4,x\nMVI_7.mp4,x\n")
    names = ("2019/a.mp4", "2019/b.mp4", "2019/c.mp4", "2019/may/d.mp4", "2023/MVI_7.mp4")
    videos = [{"id": name, "uri": (tmp_path / name).as_uri()} for name in names]
    assert match_labels_to_videos(read_labels(tmp_path / "2019" / "labels.csv"), videos) == [*videos[:4], None]


def test_relocation_ignores_sibling_of_deleted_directory(tmp_path):
    videos = [{"id": str(n), "uri": (tmp_path / "2023" / f"MVI_{n}.mp4").as_uri()} for n in range(3)]
    current, deleted = (
        [Label("", str(tmp_path / year / f"MVI_{n}.mp4"), source_index=layer) for n in range(3)]
        for layer, year in enumerate(("2023", "2019"))
    )
    assert match_labels_to_videos(deleted, videos) == videos  # Indistinguishable from a renamed directory.
    assert match_labels_to_videos(current + deleted, videos) == [*videos, None, None, None]
    (tmp_path / "2019").mkdir()
    assert match_labels_to_videos(deleted, videos) == [None] * 3
