import csv
import io
import re
import tracemalloc
import zipfile
from datetime import time, timedelta

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.inputs.labels.label import Label
from medspark.inputs.labels.matching import match_labels_to_videos, report_unmatched
from medspark.inputs.labels.reading import read_labels
from medspark.inputs.labels.targets import build_targets

EXPECTED_SUMMARY = [("007.mp4", "NA", False), ("b, c.mp4", "parade", True), ("d.mp4", "", False)]
ROWS = [["path", "event", "split"], ["007.mp4", "NA", "train"], ["b, c.mp4", "parade", "test"], ["d.mp4", "", ""]]


def read_csv_labels(tmp_path, text):
    (tmp_path / "labels.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_labels(tmp_path / "labels.csv")


def summarise_labels(labels):
    return [(label.path, label.event, label.split == "test") for label in labels]


def make_index_rows(*paths):
    uris = [Location.parse(path).uri for path in paths]
    return [{"id": uri, "uri": uri, "revision": "r", "duration_s": 60} for uri in uris]


@given(
    separator=st.sampled_from(",;\t|"),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    preamble_rows=st.sampled_from([[], [[]], [["Labels, by event"], []], [["", "", ""]]]),
    blank_rows=st.sampled_from([[], [[]], [["", "", ""]]]),
    padding=st.sampled_from(["", " "]),
    byte_order_mark=st.sampled_from(["", "\ufeff"]),
)
def test_read_labels_accepts_csv_dialects(
    tmp_path, separator, line_ending, case, preamble_rows, blank_rows, padding, byte_order_mark
):
    text = io.StringIO()
    rows = [*preamble_rows, [case(name) for name in ROWS[0]], ROWS[1], *blank_rows, *ROWS[2:], *blank_rows]
    csv.writer(text, delimiter=separator, lineterminator=line_ending).writerows(
        [padding + cell + padding for cell in row] for row in rows
    )
    assert summarise_labels(read_csv_labels(tmp_path, byte_order_mark + text.getvalue())) == EXPECTED_SUMMARY


def test_read_labels_accepts_excel_and_parquet(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["My labels"], [], *ROWS]:
        workbook.active.append(row)
    workbook.save(tmp_path / "labels.xlsx")
    pq.write_table(
        pa.table({name: [cell or None for cell in cells] for name, *cells in zip(*ROWS, strict=True)}),
        tmp_path / "l.parquet",
    )
    assert (
        summarise_labels(read_labels(tmp_path / "labels.xlsx"))
        == summarise_labels(read_labels(tmp_path / "l.parquet"))
        == EXPECTED_SUMMARY
    )


def test_read_labels_unifies_event_spelling(tmp_path):
    labels = read_csv_labels(tmp_path, "path,event\na,Flash  mob\nb,flash mob \nc\nd,Background\n")
    assert [label.event for label in labels] == ["Flash mob", "Flash mob", "", ""]


def test_read_labels_accepts_event_directories(tmp_path):
    for name in ("parade/a.mp4", "parade/deep/b.mp4", "parade/notes.txt", "Background/c.mp4", "loose.mp4"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    events = {label.path.rpartition("/")[2]: label.event for label in read_labels(tmp_path)}
    assert events == {"a.mp4": "parade", "b.mp4": "parade", "c.mp4": ""}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("what,which\na,b\n", "needs a header with a column 'path' or 'id', and a column 'event'"),
        ("file,label,class\na,b,c\n", "'label' and 'class' could both be the event"),
        ("File,Video,event\na,b,c\n", "'file' and 'video' could both be the path"),
        ("path,event,set,subset\na,b,train,test\n", "'set' and 'subset' could both be the split"),
        ("path,event,start,onset\na,b,1,2\n", "'start' and 'onset' could both be the start_s"),
        ("path,event,label\na,dog,dog\nb,cat,dog\n", "line 3: the columns 'event' and 'label' .* disagree"),
        ("path,event,split,set\na,dog,,Test\n", "line 2: the columns 'split' and 'set' .* disagree"),
        ("path,event,subset\na,b,dev\n", "line 2: the subset is 'dev'"),
        ("path,event,start\na,b,1:75\n", "line 2: start is '1:75'"),
        ("path,event,start\na,b,0:01:23:12\n", "line 2: start is '0:01:23:12'"),
        ("path,event,end\na,b,25:30:00\n", "Write it in seconds: 1530 or 91800"),
        ("path,event\n", "names no videos"),
        ("path,event\na,\n", "names no event"),
        ("path,event,Event\na,b,c\n", "two columns named 'event'"),
        ("path,event\n,parade\n", "line 2: the row has no path"),
        ("path,event\na, b.mp4,parade\n", "line 2: more cells"),
        ('path,event\na,"parade\nb,parade\n', "line 2: a quote"),
        ('path,event\na,"parade\nb,parade', "line 2: a quote"),
        ("path,event,split\na,b,dev\n", "line 2: the split is 'dev'"),
        ("path,event,start_s,end_s\na,b,5,2\n", "end_s must come after"),
        ("path;event;start_s\na;b;1,500\n", "write seconds as a plain number"),
        ("path;event;start_s;end_s\na;b;1,5;1.200\n", "both commas and points"),
        (b"path,event\ncaf\xe9,b\n", "not UTF-8"),
    ],
)
def test_read_labels_reports_cause_when_table_is_invalid(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_csv_labels(tmp_path, text)


@pytest.mark.parametrize(
    ("name", "expected_index"),
    [
        ("file:///data/cats/1.mp4", 0),
        ("/data/cats/1.mp4", 0),
        ("cats/1.mp4", 0),
        ("./dogs/1.mp4", 1),
        ("dogs\\1.mp4", 1),
        ("D:\\old\\dogs\\1.mp4", 1),
        ("dogs/1", 1),
        ("Caf\u00e9 #2", 2),
        ("cafe\u0301 #2.MP4", 2),
        ("ogs/1.mp4", None),
        ("birds/1.mp4", None),
        ("01.mp4", None),
    ],
)
def test_matching_accepts_path_variants(name, expected_index):
    videos = make_index_rows("/data/cats/1.mp4", "/data/dogs/1.mp4", "/data/Caf\u00e9 #2.mp4")
    assert match_labels_to_videos([Label("here", name)], videos) == [
        None if expected_index is None else videos[expected_index]
    ]


def test_matching_rejects_ambiguous_name():
    with pytest.raises(UserError, match=r"line 3: '1\.mp4' matches several videos, such as /a/1\.mp4 and /b/1\.mp4"):
        match_labels_to_videos([Label("line 3", "1.mp4")], make_index_rows("/a/1.mp4", "/b/1.mp4"))


def test_matching_ignores_same_file_name_when_video_is_missing():
    videos = make_index_rows("/data/cats/1.mp4")
    assert match_labels_to_videos([Label("", "/old/cats/1.mp4"), Label("", "/old/dogs/1.mp4")], videos) == [
        videos[0],
        None,
    ]


def test_report_unmatched_counts_rows_and_enforces_limit():
    labels = [Label("line 2", f"{i}.mp4", event="parade") for i in range(10)]
    assert "1 of 10 label rows match no indexed video (parade: 1)" in report_unmatched(labels, [None, *[{}] * 9])
    with pytest.raises(UserError, match="2 of 10"):
        report_unmatched(labels, [None, None, *[{}] * 8])


def build_csv_targets(tmp_path, text):
    labels = read_csv_labels(tmp_path, text)
    return build_targets(labels, match_labels_to_videos(labels, make_index_rows("/v/a.mp4", "/v/b.mp4", "/v/c.mp4")))


def test_build_targets_creates_example_per_interval(tmp_path):
    targets = build_csv_targets(
        tmp_path, "path,event,start_s,end_s\nc,,,\na,x,,\na,y,,\na,x,,\nb,x,0,10\nb,y,5,20\nb,,30,\n"
    )
    assert targets.events == ("x", "y")
    assert [(example.id[-5], example.start_s, example.end_s) for example in targets.examples] == [
        ("a", 0, None),
        ("b", 0, 10),
        ("b", 5, 20),
        ("b", 30, None),
        ("c", 0, None),
    ]
    assert targets.label_matrix.tolist() == [[1, 1], [1, 0], [0, 1], [-1, -1], [-1, -1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,event,split\na,x,train\na,y,test\n", "another split or fold"),
        ("path,event,fold,group\na,x,1,g\nb,x,2,g\n", "another split or fold"),
        ("path,event,start_s\na,x,90\n", "the duration is 60.0 s"),
    ],
)
def test_build_targets_rejects_inconsistent_labels(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        build_csv_targets(tmp_path, text)


@given(
    path=st.sampled_from(["file", "file_name", "filename", "video", "File Name", "Video Path"]),
    event=st.sampled_from(["label", "class", "category", "Event(s)", "Class name"]),
    split=st.sampled_from(["set", "subset", "split"]),
    times=st.sampled_from([("start", "end"), ("onset", "offset"), ("Start (s)", "End (s)"), ("StartTime", "EndTime")]),
    title=st.sampled_from(["", "Video\n", "Labels, by video\n"]),
    order=st.permutations(range(6)),
    separator=st.sampled_from(",;\t"),
)
def test_read_labels_accepts_column_aliases(tmp_path, path, event, split, times, title, order, separator):
    rows = [[path, event, split, *times, ""], ["a.mp4", "dog", "test", "1", "2.5", "video"]]
    (label,) = read_csv_labels(
        tmp_path, title + "".join(separator.join(row[index] for index in order) + "\n" for row in rows)
    )
    assert (label.path, label.event, label.split, label.start_s, label.end_s) == ("a.mp4", "dog", "test", 1, 2.5)


def test_read_labels_prefers_canonical_column_name(tmp_path, caplog):
    labels = read_csv_labels(
        tmp_path, "file,path,label,event,category\na.mp4,x/a.mp4,0,dog,animal\nb.mp4,x/b.mp4,1,cat,cat\n"
    )
    assert summarise_labels(labels) == [("x/a.mp4", "dog", False), ("x/b.mp4", "cat", False)]
    assert "'event' is used, and not 'label' or 'category'" in caplog.text


@pytest.mark.parametrize("start", ["start", "offset"])
def test_read_labels_derives_end_from_duration(tmp_path, start):
    (label,) = read_csv_labels(tmp_path, f"path,event,{start},duration\na,dog,0.1,0.2\n")
    assert (label.start_s, label.end_s) == (0.1, 0.3)


def test_read_labels_warns_when_time_unit_is_unsupported(tmp_path, caplog):
    assert read_csv_labels(tmp_path, "path,event,start_ms\na,dog,1500\n")[0].start_s is None
    assert "'start_ms' is ignored" in caplog.text


@given(
    st.integers(0, 36_000_000), st.sampled_from(["{h}:{m:02}:{s:06.3f}", "{h:02}:{m:02}:{s:06.3f}", "{M}:{s:06.3f}"])
)
def test_read_labels_parses_timestamps(tmp_path, time_ms, template):
    text = template.format(
        h=time_ms // 3_600_000, m=time_ms // 60_000 % 60, M=time_ms // 60_000, s=time_ms % 60_000 / 1000
    )
    for cell in (text, text.replace(".", ","), text.removesuffix(".000")):
        assert read_csv_labels(tmp_path, f"path;event;start_s\na;dog;{cell}\n")[0].start_s == time_ms / 1000


def test_read_labels_converts_parquet_durations(tmp_path):
    starts = pa.array([timedelta(seconds=83.5)], pa.duration("ms"))
    pq.write_table(pa.table({"path": ["a"], "event": ["dog"], "start_s": starts}), tmp_path / "l.parquet")
    assert read_labels(tmp_path / "l.parquet")[0].start_s == 83.5


@pytest.mark.parametrize(
    ("cell", "events"),
    [
        *((cell, ["dog", "siren"]) for cell in ("dog;siren", "Dog | SIREN", "dog, siren", "dog,siren", "dog; siren;")),
        ("['dog', 'siren']", ["dog", "siren"]),
        ("dog;rain", ["dog", "rain"]),
        ("dog;none", ["dog"]),
        ("Gunshot, gunfire;dog", ["Gunshot, gunfire", "dog"]),
        ("dog, Gunshot, gunfire", ["dog", "Gunshot, gunfire"]),
    ],
)
def test_read_labels_splits_event_lists(tmp_path, cell, events):
    labels = read_csv_labels(tmp_path, f'path,event\na,dog\nb,siren\nc,"Gunshot, gunfire"\nd,"{cell}"\ne,Gunshot\n')
    assert [label.event.lower() for label in labels if label.path == "d"] == [event.lower() for event in events]
    assert [label.event for label in labels if label.path == "c"] == ["Gunshot, gunfire"]


def test_read_labels_keeps_list_unsplit_when_items_are_unknown(tmp_path, caplog):
    assert [label.event for label in read_csv_labels(tmp_path, "path,event\na,rock|roll\n")] == ["rock|roll"]
    assert "'rock|roll' is read as one event" in caplog.text


@pytest.mark.parametrize("placeholder", ["none", "None", "-", "\u2014", "N/A", "n/a", "null"])
def test_read_labels_treats_placeholders_as_empty(tmp_path, placeholder):
    labels = read_csv_labels(
        tmp_path,
        f"path,event,split,group,start_s\na,NA,,,\nb,{placeholder},{placeholder},{placeholder},{placeholder}\n",
    )
    assert [(label.event, label.split, label.group, label.start_s) for label in labels] == [
        ("NA", "", "", None),
        ("", "", "", None),
    ]


def test_event_limit_excludes_background(tmp_path):
    text = "path,event\nquiet,\n" + "".join(f"{n},e{n}\n" for n in range(1000))
    assert len(read_csv_labels(tmp_path, text)) == 1001
    with pytest.raises(UserError, match="has 1,001 events"):
        read_csv_labels(tmp_path, text + "more,more\n")


def make_sheet(*rows):
    sheet = openpyxl.Workbook().active
    for row in rows:
        sheet.append(row)
    return sheet


def save_sheet(tmp_path, sheet):
    sheet.parent.save(tmp_path / "labels.xlsx")
    return tmp_path / "labels.xlsx"


def test_excel_reader_repeats_merged_cells(tmp_path):
    sheet = make_sheet(["Labels"], ["path", "event", "split"], [7, "dog", "test"], ["b"], ["c"], [], ["d"])
    sheet["A3"].number_format = "000"
    for cells in ("A1:C1", "B3:B6", "C3:C4"):
        sheet.merge_cells(cells)
    expected = [("007", "dog", True), ("b", "dog", True), ("c", "dog", False), ("d", "", False)]
    assert summarise_labels(read_labels(save_sheet(tmp_path, sheet))) == expected


@pytest.mark.parametrize("dimension", [b"A1:C2", b"A1:B4", b"A1"])
def test_excel_reader_ignores_stale_dimensions(tmp_path, dimension):
    with (
        zipfile.ZipFile(save_sheet(tmp_path, make_sheet(*ROWS))) as workbook,
        zipfile.ZipFile(tmp_path / "b.xlsx", "w") as stale_workbook,
    ):
        for name in workbook.namelist():
            stale_workbook.writestr(name, re.sub(rb'(?<=<dimension ref=")[^"]+', dimension, workbook.read(name)))
    assert summarise_labels(read_labels(tmp_path / "b.xlsx")) == EXPECTED_SUMMARY


@pytest.mark.parametrize("cell", ["XFD300", "XFD1048576"])
def test_excel_reader_bounds_memory_when_cell_is_distant(tmp_path, cell):
    sheet = make_sheet(*ROWS)
    sheet[cell] = sheet["F2"] = "a note"
    file = save_sheet(tmp_path, sheet)
    tracemalloc.start()
    try:
        assert summarise_labels(read_labels(file)) == EXPECTED_SUMMARY
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("member", ["notes.txt", "[Content_Types].xml"])
def test_excel_reader_rejects_other_zip_files(tmp_path, member):
    with zipfile.ZipFile(tmp_path / "labels.xlsx", "w") as archive:
        archive.writestr(member, "hello")
    with pytest.raises(UserError, match="is not an Excel workbook"):
        read_labels(tmp_path / "labels.xlsx")


@pytest.mark.parametrize(
    ("value", "number_format", "start_s"),
    [
        (time(1, 23), "h:mm", 83),  # How Excel stores a typed 1:23.
        (time(1, 23), "h:mm:ss", 4980),
        (time(0, 1, 23), "h:mm", 83),
        (time(0, 1, 23, 500_000), "mm:ss.0", 83.5),
        (timedelta(seconds=3683.5), "[h]:mm:ss.0", 3683.5),
    ],
)
def test_excel_reader_parses_time_cells_as_displayed(tmp_path, value, number_format, start_s):
    sheet = make_sheet(["path", "event", "start_s"], ["a", "dog", value])
    sheet["C2"].number_format = number_format
    assert read_labels(save_sheet(tmp_path, sheet))[0].start_s == start_s
