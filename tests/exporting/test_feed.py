"""A consumer that applies each `export --since` must have exactly the rows of a full export."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import FAST_TRAINING_SETTINGS, get_index_counts, read_index_by_file_name

import medspark
from medspark.engine import commit
from medspark.engine.run import start_run
from medspark.workspace import index_table
from medspark.workspace.safetensors_io import encode_state

# Each event is in about 25% of the corpus.
BOW_OPTIONS = {"settings": {**FAST_TRAINING_SETTINGS, "prior": 0.25}, "detectors": ["bow"]}
MIL_OPTIONS = {"settings": BOW_OPTIONS["settings"] | {"mil.epochs": 2}, "detectors": ["mil"]}
"""This model yields both detected and weak occurrences. A small `bow` yields only weak ones, a trained `mil` none."""


class FeedConsumer:
    """Maintains a copy of the detections by applying the change feed."""

    def __init__(self, workspace, **options):
        self.workspace, self.options, self.since, self.scores = workspace, options, None, {}

    def export(self, **options):
        output_path = self.workspace.parent / "feed.parquet"
        result = medspark.export(self.workspace, out=output_path, **self.options, **options)
        keys = ("id", "event", "start_s", "end_s") if self.options.get("occurrences") else ("id", "event")
        rows = pq.read_table(output_path).to_pylist()
        scores = {tuple(map(row.get, keys)): row["score"] for row in rows}
        assert len(scores) == len(rows)
        return result["last_run"], scores

    def apply_changes(self):
        """Apply the changes, assert that the copy equals a full export, and return (upsert count, retraction count)."""
        self.since, changes = self.export(since=self.since)
        retracted_keys = [key for key, score in changes.items() if score is None]
        assert set(retracted_keys) <= set(self.scores)
        self.scores = {key: score for key, score in (self.scores | changes).items() if score is not None}
        assert self.scores == self.export()[1]
        return len(changes) - len(retracted_keys), len(retracted_keys)


@pytest.fixture
def scored_workspace(spark, corpus, tmp_path, request):
    source = shutil.copytree(corpus[0], tmp_path / "videos")
    run = medspark.run(source, tmp_path / "ws", labels=corpus[1], **getattr(request, "param", BOW_OPTIONS))["run"]
    return source, tmp_path / "ws", run


@pytest.mark.parametrize("scored_workspace", [MIL_OPTIONS], ids=["mil"], indirect=True)
def test_feed_retracts_pruned_rescored_moved_and_removed_hits(scored_workspace, corpus, tmp_path):
    source, workspace, run = scored_workspace
    *_, ninth_score = medspark.search(workspace, event="siren", top=9)["score"].to_pylist()
    all_hits, sirens = FeedConsumer(workspace), FeedConsumer(workspace, event="siren", min_score=ninth_score)
    assert (all_hits.apply_changes(), sirens.apply_changes(), sirens.apply_changes()) == ((126, 0), (9, 0), (0, 0))
    weak, detected = FeedConsumer(workspace, occurrences=True), FeedConsumer(workspace, occurrences=True, detected=True)
    assert weak.apply_changes()[0] > detected.apply_changes()[0] > 0
    assert weak.apply_changes() == (0, 0)
    with pytest.raises(medspark.UserError, match="from an export without occurrences=True"):
        weak.export(since=all_hits.since)

    pruned, changed = (
        video.rpartition("/")[2] for video in medspark.search(workspace, event="siren", top=2)["id"].to_pylist()
    )
    (source / pruned).unlink()
    shutil.copy(source / "engine-010.mp4", source / changed)
    medspark.index(source, workspace, prune=True)
    medspark.score(workspace)
    medspark.compact(workspace, keep_hours=0)
    with pytest.raises(medspark.UserError, match=r"id of a run.*Export everything once.*last_run"):
        all_hits.export(since=run)
    assert (all_hits.apply_changes(), sirens.apply_changes()) == ((3, 3), (0, 2))
    assert min(*weak.apply_changes(), detected.apply_changes()[1]) > 0

    medspark.index(source.rename(tmp_path / "moved"), workspace, moved_from=source)
    assert (all_hits.apply_changes(), sirens.apply_changes()) == ((123, 123), (7, 7))
    assert [consumer.apply_changes() for consumer in (weak, detected)] == [
        (len(consumer.scores),) * 2 for consumer in (weak, detected)
    ]

    lines = corpus[1].read_text().splitlines()
    (tmp_path / "fewer.csv").write_text("\n".join(line for line in lines if "applause" not in line))
    medspark.train(workspace, labels=tmp_path / "fewer.csv", **MIL_OPTIONS)
    medspark.score(workspace)
    assert all_hits.apply_changes() == (82, 41)
    for consumer in (sirens, weak, detected):
        consumer.apply_changes()
    assert {event for _, event, *_ in weak.scores} == {"engine", "siren"}


def test_compact_drops_old_models_and_expires_cursors(scored_workspace, corpus, tmp_path):
    source, workspace, _ = scored_workspace
    first_model = medspark.status(workspace)["current_model"]
    old_consumer, consumer = FeedConsumer(workspace), FeedConsumer(workspace)
    old_consumer.apply_changes()
    fits, bases = set(workspace.glob("fits/*")), set(workspace.glob("bases/*"))
    (workspace / "reviews").mkdir()
    (workspace / "reviews" / "siren.csv").write_text("verdicts")
    (workspace / "bases" / "codebook-0123456789abcdef.safetensors").write_bytes(encode_state({"unused": np.ones(3)}))

    def train(**settings):
        return medspark.train(
            workspace, labels=corpus[1], **BOW_OPTIONS | {"settings": BOW_OPTIONS["settings"] | settings}
        )["model"]

    def drop_old_models():
        return medspark.compact(workspace, keep_hours=0, keep_models=1)["dropped_models"]

    middle, other_svrs = train(prior=0.3), train(**{"bow.svr.models": 2})
    assert len(set(workspace.glob("fits/*"))) == 2 * len(fits)
    latest = train(prior=0.2)
    with start_run("train", workspace, {}):
        assert drop_old_models() == []
    assert drop_old_models() == [middle, other_svrs]  # `first_model` is still served, and shares its fit with `latest`.
    assert (set(workspace.glob("fits/*")), set(workspace.glob("bases/*"))) == (fits, bases)
    medspark.score(workspace)
    consumer.apply_changes()
    assert drop_old_models() == [first_model]
    assert [path.name for path in workspace.glob("scores/*")] == [latest]
    assert {path.name for path in workspace.glob(f"**/{first_model}*")} == {
        f"{first_model}.dropped.json",
        f"{first_model}-0",
    }
    assert (workspace / "reviews" / "siren.csv").read_text() == "verdicts"
    assert consumer.apply_changes() == (0, 0)

    assert train() == first_model  # The same model id is created again, and its table's versions restart.
    medspark.score(workspace)
    assert len(old_consumer.export(since=old_consumer.since)[1]) == 126
    assert consumer.apply_changes() == (126, 0)

    stale_cursor = consumer.since
    (source / "siren-018.mp4").unlink()
    medspark.index(source, workspace, prune=True)
    assert consumer.apply_changes() == (0, 3)
    medspark.compact(workspace, keep_days=1)
    assert len(consumer.export(since=stale_cursor)[1]) == 3
    last_run = medspark.compact(workspace, keep_days=0)["run"]
    assert {path.stem for path in workspace.glob("*/2*Z-*")} == {last_run}
    assert consumer.apply_changes() == (0, 0)
    assert medspark.metrics_table(workspace).num_rows
    with pytest.raises(medspark.UserError, match="have been dropped"):
        old_consumer.export(since=old_consumer.since)
    with pytest.raises(medspark.UserError, match="older than the changes"):
        consumer.export(since=stale_cursor)


def test_feed_loses_no_rows_when_exported_between_commits(scored_workspace, tmp_path, monkeypatch):
    source, workspace, _ = scored_workspace
    small_batches = {"settings": {"index.task_videos": 1, "index.wave_tasks": 1}}
    for index in range(8):
        shutil.copy(source / "siren-018.mp4", source / f"new-{index}.mp4")
    medspark.index(source, workspace, **small_batches)
    consumer, change_counts = FeedConsumer(workspace, event="siren"), []
    commit_batch = commit.BatchCommitter.commit_batch
    consumer.apply_changes()

    def commit_and_export(*arguments):
        commit_batch(*arguments)
        change_counts.append(consumer.apply_changes()[0])

    monkeypatch.setattr(commit.BatchCommitter, "commit_batch", commit_and_export)
    monkeypatch.setattr("medspark.scoring.score._TASK_VIDEOS", 1)
    medspark.score(workspace, **small_batches)
    assert len(change_counts) > 1
    assert sum(change_counts) == 8


def test_redecode_updates_only_rows_of_older_decoder(scored_workspace, monkeypatch):
    source, workspace, _ = scored_workspace
    assert get_index_counts(medspark.index(source, workspace, redecode=True)) == (0, 42, 0)
    table = medspark.workspace.workspace.Workspace.open(workspace).index
    snapshot = table.load_snapshot()
    (rows,) = table.read(snapshot.files[0])
    old_revisions = [[revision.removesuffix(index_table.DECODER_SUFFIX) for revision in rows["revision"].to_pylist()]]
    table.commit_files(snapshot, table.write([rows.set_column(2, "revision", old_revisions)]), snapshot.files[:1])
    medspark.score(workspace)

    assert get_index_counts(medspark.index(source, workspace)) == (0, 42, 0)
    assert get_index_counts(medspark.index(source, workspace, redecode=True)) == (len(rows), 42 - len(rows), 0)
    assert (medspark.score(workspace)["scored"], len(read_index_by_file_name(workspace))) == (len(rows), 42)
