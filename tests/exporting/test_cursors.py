"""`export --since` across new models."""

import pyarrow.parquet as pq
import pytest
from result_tables import publish_results

import medspark


def export_scores(workspace, **options):
    """Return the cursor, and the score or None for each (id, event)."""
    output_path = workspace.parent / "feed.parquet"
    cursor = medspark.export(workspace, out=output_path, min_score=0.5, **options)["last_run"]
    return cursor, {(row["id"], row["event"]): row["score"] for row in pq.read_table(output_path).to_pylist()}


@pytest.mark.parametrize("occurrences", [False, True])
@pytest.mark.parametrize(("old", "new"), [("Dog", "dog"), ("dog_bark", "dog bark"), ("cafe\u0301", "CAF\u00c9")])
def test_since_retracts_earlier_spelling(tmp_path, old, new, occurrences):
    workspace, options = tmp_path / "ws", {"event": new, "occurrences": occurrences}
    publish_results(workspace, {old: {"a": 0.9, "b": 0.9}, "cat": {"a": 0.9, "b": 0.9}})
    cursor, _ = export_scores(workspace, **options)
    publish_results(workspace, {new: {"a": 0.8, "b": 0.1}})
    _, changes = export_scores(workspace, since=cursor, **options)
    assert changes == {("a", new): 0.8, ("a", old): None, ("b", old): None}


@pytest.mark.parametrize("since", ["20270104T231803Z-ee4890", "yesterday", ""])
def test_since_rejects_non_cursor_and_keeps_output(tmp_path, since):
    publish_results(tmp_path / "ws", {"dog": {"a": 0.9}})
    export_scores(tmp_path / "ws")
    with pytest.raises(medspark.UserError, match=r"Export everything once.*`last_run`"):
        export_scores(tmp_path / "ws", since=since)
    assert pq.read_table(tmp_path / "feed.parquet")["id"].to_pylist() == ["a"]


@pytest.mark.usefixtures("spark")
@pytest.mark.parametrize("occurrences", [False, True])
def test_since_survives_keep_models(tmp_path, occurrences):
    workspace = tmp_path / "ws"
    first = publish_results(workspace, {"dog": {"a": 0.9, "b": 0.9, "c": 0.1}})
    cursor, _ = export_scores(workspace, occurrences=occurrences)
    for score in (0.6, 0.7, 0.8):
        publish_results(workspace, {"dog": {"a": score, "b": 0.1, "c": 0.1}})
    assert medspark.compact(workspace, keep_hours=0, keep_models=3, keep_days=90)["dropped_models"] == [first.id]
    _, changes = export_scores(workspace, since=cursor, occurrences=occurrences)
    assert changes == {("a", "dog"): 0.8, ("b", "dog"): None}

    assert len(medspark.compact(workspace, keep_hours=0, keep_models=1, keep_days=0)["dropped_models"]) == 2
    assert list(workspace.glob("models/**/*.parquet")) == []
    with pytest.raises(medspark.UserError, match="Export everything"):
        export_scores(workspace, since=cursor, occurrences=occurrences)
