"""Test scheduled runs, between which the source changes."""

import csv
import json
import re
import runpy
import shutil

import pyarrow.parquet as pq
import pytest
from support import (
    FAST_TRAINING_SETTINGS,
    ROOT,
    get_index_counts,
    make_sine_wave,
    read_comparable_rows,
    read_index_by_file_name,
    run_cli,
    write_wav,
)

import medspark

pytestmark = pytest.mark.usefixtures("spark")

BOW_OPTIONS = {"settings": FAST_TRAINING_SETTINGS, "detectors": ["bow"]}


def get_scores(workspace):
    hits = medspark.search(workspace, event="siren", top=999).to_pylist()
    scores_by_name = {hit["uri"].rpartition("/")[2]: hit["score"] for hit in hits}
    assert len(scores_by_name) == len(hits)
    return scores_by_name


def test_pipeline_handles_changed_and_moved_source_incrementally(corpus, tmp_path, caplog):
    source, workspace, output_path = (
        shutil.copytree(corpus[0], tmp_path / "videos"),
        tmp_path / "ws",
        tmp_path / "new.csv",
    )
    medspark.run(source, workspace, labels=corpus[1], **BOW_OPTIONS)
    first_export, before = medspark.export(workspace, out=tmp_path / "all.parquet"), get_scores(workspace)
    assert first_export["rows"] == pq.read_metadata(tmp_path / "all.parquet").num_rows == 42 * 3

    shutil.copy(source / "siren-018.mp4", source / "new.mp4")
    shutil.copy(source / "siren-019.mp4", source / "engine-009.mp4")
    (source / "applause-000.mp4").write_text("broken since last night")
    (source / "applause-001.mp4").unlink()
    indexed = medspark.index(source, workspace, prune=True)
    assert (*get_index_counts(indexed), indexed["pruned"]) == (2, 39, 1, 1)
    assert get_index_counts(medspark.index(source, workspace)) == (0, 42, 0)
    assert "applause-001.mp4" not in get_scores(workspace)
    assert "changed since the last scoring" in caplog.text
    scored = medspark.score(workspace)
    assert (scored["scored"], scored["unchanged"]) == (2, 39)
    expected = {**before, "new.mp4": before["siren-018.mp4"], "engine-009.mp4": before["siren-019.mp4"]}
    del expected["applause-000.mp4"], expected["applause-001.mp4"]
    caplog.clear()
    assert get_scores(workspace) == expected
    assert [message for message in caplog.messages if "not reliable yet" not in message] == []

    low, high = sorted((expected[name], name) for name in ("new.mp4", "engine-009.mp4"))
    for min_score, expected_hits in ((low[0], [low, high]), (high[0], [high])):
        second_export = medspark.export(
            workspace, out=output_path, since=first_export["last_run"], event="siren", min_score=min_score
        )
        with open(output_path) as file:
            hits = [row for row in csv.DictReader(file) if row["score"]]
        assert sorted((float(row["score"]), row["uri"].rpartition("/")[2]) for row in hits) == expected_hits
    assert medspark.export(workspace, out=output_path, since=second_export["last_run"])["rows"] == 0
    record = json.loads((workspace / "runs" / "latest-score.json").read_text())
    assert (record["run"], record["status"], record["scored"]) == (scored["run"], "ok", 2)

    moved = shutil.copytree(source, tmp_path / "elsewhere", copy_function=shutil.copy)  # with new modification times
    write_wav(moved / "new.mp4", make_sine_wave())
    with pytest.raises(medspark.UserError, match=r"(?i)check .*moved.from"):
        medspark.index(moved, workspace, moved_from=tmp_path / "typo")
    move_result = medspark.index(moved, workspace, moved_from=source)
    assert (*get_index_counts(move_result), move_result["moved"]) == (1, 41, 0, 41)
    assert all("elsewhere" in row["id"] for row in read_index_by_file_name(workspace).values())
    assert get_index_counts(medspark.index(moved, workspace)) == (0, 42, 0)
    assert medspark.score(workspace)["scored"] == 1
    assert get_scores(workspace).keys() == expected.keys()

    rows, ranking = read_comparable_rows(workspace), get_scores(workspace)
    assert medspark.compact(workspace)["deleted"] == 0
    assert medspark.compact(workspace, keep_hours=0)["deleted"] > 0
    assert len(list(workspace.glob("index/*.parquet"))) == len(list(workspace.glob("scores/*/*.parquet"))) == 1
    assert (read_comparable_rows(workspace), get_scores(workspace)) == (rows, ranking)


def test_documented_schedule_limits_disk_usage_to_three_times_live_data(tmp_path):
    benchmark = runpy.run_path(ROOT / "benchmarks" / "nights.py")
    nights = list(benchmark["simulate_nights"](tmp_path, videos=150, count=3))
    assert [night.is_feed_consistent for night in nights] == [True] * 3
    assert 1.5 < max(night.disk_mb / night.live_mb for night in nights) < 3


def test_prune_is_limited_to_source_and_requires_nonempty_listing(tmp_path):
    workspace = tmp_path / "ws"
    for name in ("one/a.wav", "one/b.wav", "one more/c.wav"):
        write_wav(tmp_path / name, make_sine_wave())
    medspark.index(tmp_path / "one", workspace)
    medspark.index(tmp_path / "one more", workspace)
    (tmp_path / "one" / "a.wav").unlink()
    result = medspark.index(tmp_path / "one", workspace)
    (note,) = result["notes"]
    assert result["pruned"] == 0
    assert re.fullmatch(r"1 indexed videos have gone from this source; \S*prune\S* removes them\.", note)
    assert medspark.index(tmp_path / "one", workspace, prune=True)["pruned"] == 1
    for remove in ((tmp_path / "one" / "b.wav").unlink, (tmp_path / "one").rmdir):
        remove()
        with pytest.raises(medspark.UserError):
            medspark.index(tmp_path / "one", workspace, prune=True)
    assert set(read_index_by_file_name(workspace)) == {"b.wav", "c.wav"}


def test_prune_keeps_features_of_unreachable_manifest_video(tmp_path):
    manifest, workspace = tmp_path / "list.csv", tmp_path / "ws"
    write_wav(tmp_path / "disk" / "a.wav", make_sine_wave())
    manifest.write_text("path\ndisk/a.wav\n")
    medspark.index(manifest, workspace)
    before = read_comparable_rows(workspace)
    (tmp_path / "disk").rename(tmp_path / "unmounted")
    assert "cannot be found" in medspark.index(manifest, workspace, prune=True)["notes"][0]
    assert read_comparable_rows(workspace) == before


def test_index_retries_only_transient_failures(tmp_path):
    manifest, workspace = tmp_path / "list.csv", tmp_path / "ws"
    manifest.write_text("path,size,modified\n" + "".join(f"{name}.wav,1,1\n" for name in ("broken", "late", "never")))
    (tmp_path / "broken.wav").write_text("words")

    def run_index(**options):
        return get_index_counts(
            medspark.index(manifest, workspace, settings={"index.attempts": 2, "index.max_failed_share": 1}, **options)
        )

    assert run_index() == (0, 0, 3)
    write_wav(tmp_path / "late.wav", make_sine_wave())
    assert run_index() == (1, 1, 1)
    assert run_index() == (0, 3, 0)
    assert run_index(retry_failed=True) == (0, 1, 2)


def test_index_retries_with_exponential_backoff_without_failing_run(tmp_path):
    manifest, workspace = tmp_path / "list.csv", tmp_path / "ws"
    manifest.write_text("path,size,modified\n" + "".join(f"{name}.wav,1,1\n" for name in "abcde"))
    for name in "abc":
        write_wav(tmp_path / f"{name}.wav", make_sine_wave())

    def run_index():
        return medspark.index(manifest, workspace, settings={"index.attempts": 2})

    assert [run_index()["failed"] for _ in range(7)] == [2, 2, 0, 2, 0, 0, 0]
    for name in "de":
        write_wav(tmp_path / f"{name}.wav", make_sine_wave())
    assert get_index_counts(run_index()) == (2, 3, 0)


def test_index_commits_successes_and_exits_with_error_when_too_many_fail(tmp_path):
    write_wav(tmp_path / "videos" / "good.wav", make_sine_wave())
    for name in "abc":
        (tmp_path / "videos" / f"{name}.mp4").write_text("words")
    result = run_cli("index", tmp_path / "videos", "-w", tmp_path / "ws", "--json")
    assert (result.returncode, get_index_counts(json.loads(result.stdout))) == (1, (1, 0, 3))
    assert read_index_by_file_name(tmp_path / "ws")["good.wav"]["status"] == "ok"
    record = json.loads((tmp_path / "ws" / "runs" / "latest-index.json").read_text())
    assert (record["status"], record["failed"]) == ("failed", 3)


def test_export_escapes_formulas(corpus, workspace, tmp_path):
    (tmp_path / "labels.csv").write_text(corpus[1].read_text().replace(",siren,", ",=1+1,"))
    medspark.run(corpus[0], workspace, labels=tmp_path / "labels.csv", **BOW_OPTIONS)
    medspark.export(workspace, out=tmp_path / "out.csv", event="=1+1")
    with open(tmp_path / "out.csv") as file:
        assert {row["event"] for row in csv.DictReader(file)} == {"'=1+1"}
