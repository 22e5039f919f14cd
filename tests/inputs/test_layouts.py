"""The file layouts of public datasets, and labels from several files."""

import bz2

import pytest
from hypothesis import given
from hypothesis import strategies as st

from medspark.core.errors import UserError
from medspark.inputs.datasets import yfcc
from medspark.inputs.labels.matching import match_labels_to_videos
from medspark.inputs.labels.reading import read_labels
from medspark.inputs.labels.targets import build_targets
from medspark.inputs.sources.source import open_source


def write_csv_files(directory, **files):
    for name, text in files.items():
        (directory / f"{name}.csv").write_text(text)
    return [directory / f"{name}.csv" for name in files]


def summarise_targets(files, names):
    """Return the events, and each video's row of the label matrix followed by its `is_test`."""
    labels = read_labels(files)
    videos = [{"id": name, "uri": f"file:///v/{name}", "revision": "r", "duration_s": 60} for name in names.split()]
    targets = build_targets(labels, match_labels_to_videos(labels, videos))
    rows = zip(targets.examples, targets.label_matrix.tolist(), strict=True)
    return targets.events, {example.id: (*target_row, example.is_test) for example, target_row in rows}


def list_videos(source, **options):
    partitions = open_source(source, **options).partitions
    return [
        (row["id"], row["uri"]) for partition in partitions for batch in partition() for row in batch.videos.to_pylist()
    ]


@pytest.mark.parametrize("separator", ["\t", ","])
def test_yli_med_table_yields_targets(tmp_path, separator):
    rows = """VIDEO_IDENTIFIER,EVENT_NUMBER,EVENT_CATEGORY,RELATION_TO_EVENT,SET,NOTES
00e1,Ev101,Birthday Party,Positive,Training,
00e2,Ev102,Flash Mob,Positive,Test,
00e3,Ev101,Birthday Party,Near_Miss,Training,
00e4,Ev102,Flash Mob,Related,Test,
00e5,Ev100,None of the above,Negative,Training,
"""
    assert summarise_targets(
        write_csv_files(tmp_path, yli=rows.replace(",", separator)), "00e1.mp4 00e2.mp4 00e3.mp4 00e4.mp4 00e5.mp4"
    ) == (
        ("Birthday Party", "Flash Mob"),
        {
            "00e1.mp4": (1, -1, False),
            "00e2.mp4": (-1, 1, True),
            "00e3.mp4": (0, -1, False),
            "00e4.mp4": (-1, 0, True),
            "00e5.mp4": (-1, -1, False),
        },
    )


def test_trecvid_tables_yield_targets_and_listing(tmp_path, caplog):
    clips, _, judgements, _, reference = write_csv_files(
        tmp_path,
        MED_ClipMD='"ClipID","MEDIA_FILE","CODEC"\n'
        + "".join(f'"00{n}","HVC00{n}.mp4","MPEG4"\n' for n in range(1, 6)),
        MED_EventDB='"EventID","EventName"\n"E006","Birthday party"\n"E012","Parade"\n',
        MED_JudgementMD='"ClipID","EventID","INSTANCE_TYPE"\n"001","E006","positive"\n"002","E012","near_miss"\n'
        '"003","NULL","NULL"\n',
        MED_TrialIndex='"TrialID","EventID","ClipID"\n'
        + "".join(f'"{clip}.{event}","{event}","{clip}"\n' for clip in ("004", "005") for event in ("E006", "E012")),
        MED_Ref='"TrialID","Targ"\n"004.E006","n"\n"004.E012","y"\n"005.E006","n"\n"005.E012","n"\n',
    )
    names = " ".join(f"HVC00{n}.mp4" for n in range(1, 6))
    events, label_matrix = summarise_targets([judgements, reference], names)
    assert events == ("Birthday party", "Parade")
    assert list(label_matrix.values()) == [
        (1, -1, False),
        (-1, 0, False),
        (-1, -1, False),
        (-1, 1, True),
        (-1, -1, True),
    ]
    assert (summarise_targets([judgements, reference, clips], names), caplog.text) == ((events, label_matrix), "")
    (empty,) = write_csv_files(tmp_path, MED_more_JudgementMD='"ClipID","EventID","INSTANCE_TYPE"\n')
    read_labels([judgements, empty])
    assert f"{empty} names no videos" in caplog.text
    assert list_videos(clips, only=judgements) == [(f"00{n}", (tmp_path / f"HVC00{n}.mp4").as_uri()) for n in (1, 2, 3)]
    with pytest.raises(UserError, match="ClipMD, which has no labels"):
        read_labels(clips)


def test_trecvid_reader_finds_targets_of_nist_sample(data):
    labels = read_labels(data / "nist" / "MTest.derivSys.ref.csv")
    expected_target_count = (data / "nist" / "MTest.derivSys.ref.csv").read_text().count('"y"')
    assert sum(label.relation == "is" and bool(label.event) for label in labels) == expected_target_count


def test_esc50_labels_match_any_encoding(tmp_path):
    (metadata_file,) = write_csv_files(
        tmp_path, esc50="filename,fold,target,category,esc10,src_file,take\n1-7-A-0.wav,3,0,dog,True,7,A\n"
    )
    assert [(label.event, label.fold) for label in read_labels(metadata_file)] == [("dog", "3")]
    assert summarise_targets(metadata_file, "1-7-A-0.ogg")[1] == {"1-7-A-0.ogg": (1, False)}


def summarise_examples(files, durations):
    """Return each example's file, interval and positive events. `durations` maps file names to seconds."""
    labels = read_labels(files)
    videos = [
        {"id": f"/{name}", "uri": f"file:///v/{name}", "revision": "r", "duration_s": duration_s}
        for name, duration_s in durations.items()
    ]
    targets = build_targets(labels, match_labels_to_videos(labels, videos))
    return [
        (
            example.id[1:],
            example.start_s,
            example.end_s,
            [event for event, target in zip(targets.events, target_row, strict=True) if target > 0],
        )
        for example, target_row in zip(targets.examples, targets.label_matrix, strict=True)
    ]


def test_generic_table_keeps_columns_when_headers_resemble_esc50(tmp_path):
    (label,) = read_labels(
        write_csv_files(tmp_path, a="filename,category,split,group,start_s,end_s\na.mp4,dog,test,g,1,2\n")
    )
    assert (label.event, label.split, label.group, label.start_s, label.end_s) == ("dog", "test", "g", 1, 2)


def test_esc50_groups_by_recording_and_keeps_published_folds(tmp_path):
    clips = [(1, 7, "A"), (1, 7, "B"), (1, 8, "A"), (2, 9, "A"), (3, 9, "A")]
    rows = "".join(f"{fold}-{source}-{take}-0.wav,{fold},0,dog,True,{source},{take}\n" for fold, source, take in clips)
    labels = read_labels(write_csv_files(tmp_path, esc50="filename,fold,target,category,esc10,src_file,take\n" + rows))
    videos = [{"id": label.path, "revision": "r", "duration_s": 5} for label in labels]
    clips = build_targets(labels, videos).examples
    groups = [clip.group for clip in clips]
    assert [groups.index(group) for group in groups] == [0, 0, 2, 3, 4]
    assert [clip.fold for clip in clips] == ["1", "1", "1", "2", "3"]


def test_esc50_folds_are_rejected_when_many_recordings_span_folds(tmp_path):
    rows = "".join(f"{n}.wav,{n % 2},dog,{n // 2}\n" for n in range(40))
    with pytest.raises(UserError, match="another split or fold"):
        summarise_examples(
            write_csv_files(tmp_path, a="filename,fold,category,src_file\n" + rows), {f"{n}.wav": 5 for n in range(40)}
        )


def test_urbansound8k_recording_times_are_ignored(tmp_path):
    files = write_csv_files(
        tmp_path, a="slice_file_name,fsID,start,end,salience,fold,classID,class\n9-3-0-1.wav,9,2,6,1,5,3,dog\n"
    )
    assert summarise_examples(files, {"9-3-0-1.opus": 4}) == [("9-3-0-1.opus", 0, None, ["dog"])]
    assert [(label.fold, label.group) for label in read_labels(files)] == [("5", "9")]


def test_dcase_weak_labels_apply_to_whole_files(tmp_path):
    files = write_csv_files(tmp_path, weak="filename\tevent_labels\nYa_50.000_60.000.wav\tAlarm_bell,Dog\nb.wav\tCat\n")
    assert summarise_examples(files, {"Ya_50.000_60.000.wav": 10, "b.wav": 10}) == [
        ("Ya_50.000_60.000.wav", 0, None, ["Alarm_bell", "Dog"]),
        ("b.wav", 0, None, ["Cat"]),
    ]


def test_dcase_strong_labels_yield_intervals(tmp_path):
    rows = "a.wav\t0.467\t0.717\tDog\na.wav\t1.919\t10.000\tCat\na.wav\t10.000\t10.000\tDog\nb.wav\t\t\t\n"
    assert summarise_examples(
        write_csv_files(tmp_path, a="filename\tonset\toffset\tevent_label\n" + rows), {"a.wav": 10, "b.wav": 10}
    ) == [
        ("a.wav", 0.467, 0.717, ["Dog"]),
        ("a.wav", 1.919, 10, ["Cat"]),
        ("b.wav", 0, None, []),
    ]


SEGMENTS = """# Segments csv created Sun Mar  5 10:54:31 2017
# num_ytids=1, num_segs=1, num_unique_labels=2, num_positive_labels=2
# YTID, start_seconds, end_seconds, positive_labels
"""
CLASSES = 'index,mid,display_name\n0,/m/0a,"Dog"\n1,/t/dd01,"Gunshot, gunfire"\n'


@given(
    youtube_id=st.sampled_from(["--abcDEF123", "YabcDEF_123", "abcDEF1_-45"]),
    name=st.sampled_from(
        ["{0}.wav", "Y{0}.wav", "{0}_{1}.000_{2}.000.wav", "Y{0}_{1}_{2}.flac", "{0}_{3}.wav", "A walk [{0}].mp4"]
    ),
    start=st.sampled_from([1, 5, 30, 590]),
    header=st.sampled_from([SEGMENTS, "id,start_s,end_s,event\n"]),
    clip_s=st.sampled_from([9.2, 10, 10.03]),
    after_s=st.sampled_from([0, 100]),
)
def test_audioset_times_apply_to_full_videos_only(tmp_path, youtube_id, name, start, header, clip_s, after_s):
    row = f'{youtube_id}, {start}.000, {start + 10}.000, "/m/0a,/t/dd01"\n'
    segments, _ = write_csv_files(tmp_path, segments=header + row, class_labels_indices=CLASSES)
    name, events = name.format(youtube_id, start, start + 10, start * 1000), ["Dog", "Gunshot, gunfire"]
    other_segment = {f"{youtube_id}_700.000_710.000.wav": 10}
    assert summarise_examples(segments, {name: clip_s, **other_segment}) == [(name, 0, None, events)]
    assert summarise_examples(segments, {name: start + 10 + after_s}) == [(name, start, start + 10, events)]


def test_audioset_infers_test_split_and_falls_back_to_class_ids(tmp_path, caplog):
    files = write_csv_files(
        tmp_path,
        balanced_train_segments=SEGMENTS + 'a, 0.000, 10.000, "/m/0a,/t/dd01"\n',
        eval_segments=SEGMENTS + 'b, 0.000, 10.000, "/m/0a"\n',
    )
    assert summarise_targets(files, "a.wav b.wav") == (
        ("/m/0a", "/t/dd01"),
        {"a.wav": (1, 1, False), "b.wav": (1, -1, True)},
    )
    assert "no class_labels_indices.csv" in caplog.text
    assert (
        summarise_targets([*files, *write_csv_files(tmp_path, class_labels_indices=CLASSES)], "a.wav b.wav")[0][0]
        == "Dog"
    )


def test_audioset_rejects_two_segments_for_one_clip(tmp_path):
    files = write_csv_files(tmp_path, segments=SEGMENTS + 'a, 30.000, 40.000, "/m/0a"\na, 50.000, 60.000, "/t/dd01"\n')
    with pytest.raises(UserError, match="line 5: the file is one clip"):
        summarise_examples(files, {"a.wav": 10})


def format_yfcc_line(number, is_video):
    return "\t".join([str(number), f"9{number}", f"abc{number:029x}", *["a+title"] * 21, str(int(is_video))]) + "\n"


@given(st.lists(st.booleans(), max_size=30), st.integers(100, 2000), st.integers(50, 900))
def test_yfcc100m_lists_each_video_once_for_any_partitioning(
    tmp_path, monkeypatch, video_flags, partition_bytes, read_bytes
):
    monkeypatch.setattr(yfcc, "_PARTITION_BYTES", partition_bytes)
    monkeypatch.setattr(yfcc, "_READ_BYTES", read_bytes)
    text = "".join(format_yfcc_line(*pair) for pair in enumerate([*video_flags, True])).encode()
    (tmp_path / "yfcc100m_dataset").write_bytes(text)
    (tmp_path / "yfcc100m_dataset.bz2").write_bytes(bz2.compress(text))
    (directory := tmp_path / "data" / "videos" / "mp4").mkdir(parents=True, exist_ok=True)
    expected = [
        (f"9{n}", f"{directory.as_uri()}/abc/000/abc{n:029x}.mp4")
        for n, is_video in enumerate([*video_flags, True])
        if is_video
    ]
    for name in ("yfcc100m_dataset", "yfcc100m_dataset.bz2"):
        assert list_videos(tmp_path / name, media_root=tmp_path) == expected


def test_yfcc100m_requires_hashes_and_media_root(tmp_path):
    (tmp_path / "long").write_text(format_yfcc_line(0, True))
    (tmp_path / "short").write_text("\t".join(["12", *["a"] * 21, "1"]) + "\n")
    for name, message in (("long", "media_root"), ("short", "23-field")):
        with pytest.raises(UserError, match=message):
            list_videos(tmp_path / name)


def test_overrides_apply_later_files_and_limit_verdicts_to_training(tmp_path):
    files = write_csv_files(
        tmp_path,
        first="path,event,split\na,x,train\nb,y,test\nc,x,train\nd,,test\n",
        second="path,event\nb,x\n",
        review="id,event,start_s,end_s,verdict\nc,x,,,No\nd,x,1,2,yes\ne,y,1,2,YES\nf,y,1,2,no\ng,y,1,2,\n",
    )
    assert summarise_targets(files, "a b c d e f g")[1] == {
        "a": (1, -1, False),
        "b": (1, -1, True),
        "c": (-1, -1, False),
        "d": (-1, -1, True),
        "e": (-1, 1, False),
        "f": (0, -1, False),
    }


def test_read_labels_reports_line_when_verdict_is_invalid(tmp_path):
    with pytest.raises(UserError, match="line 3: the verdict is 'maybe'; it must be yes or no"):
        read_labels(write_csv_files(tmp_path, review="id,event,verdict\na,x,yes\nb,x,maybe\n"))


def test_verdict_applies_to_its_interval_only(tmp_path):
    review = "id,event,start_s,end_s,verdict\na,x,1,2,no\nb,x,1,2,no\nb,x,30,35,yes\n"
    labels = read_labels(write_csv_files(tmp_path, first="path,event\na,x\n", review=review))
    videos = [{"id": name, "uri": f"file:///v/{name}", "revision": "r", "duration_s": 60} for name in "ab"]
    targets = build_targets(labels, match_labels_to_videos(labels, videos))
    rows = [
        (example.id, example.start_s, example.end_s, *row)
        for example, row in zip(targets.examples, targets.label_matrix, strict=True)
    ]
    assert rows == [("a", 0, None, 1), ("a", 1, 2, -1), ("b", 1, 2, -1), ("b", 30, 35, 1)]
