"""`search --top` and `--all`, and unusual values of `--like`."""

import csv
import io
import json
import os
import shutil

import pytest
from result_tables import publish_results
from support import run_cli

import medspark
from medspark.cli import main

ROW_COUNTERS = {
    "--csv": lambda text: len(list(csv.DictReader(io.StringIO(text)))),
    "--unlabelled": lambda text: len(list(csv.DictReader(io.StringIO(text)))),
    "--json": lambda text: len(json.loads(text)),
    "--detected": lambda text: len(text.splitlines()) - 1,
}


@pytest.fixture(scope="module")
def scored_workspace(tmp_path_factory):
    workspace = tmp_path_factory.mktemp("limits") / "ws"
    publish_results(workspace, {"dog": {f"v{index}": 0.6 + index / 1000 for index in range(135)}})
    return workspace


@pytest.mark.parametrize("output_flag", ROW_COUNTERS)
@pytest.mark.parametrize(
    ("limit", "row_count"), [([], 20), (["--top=134"], 134), (["--top=135"], 135), (["--all"], 135)]
)
def test_command_reports_truncation(scored_workspace, capsys, monkeypatch, output_flag, limit, row_count):
    monkeypatch.setattr("medspark.scoring.hits._CSV_CHUNK_ROWS", 50)
    monkeypatch.setattr("medspark.cli.command._JSON_BATCH_ROWS", 50)
    with pytest.raises(SystemExit, match="0"):
        main(["search", "-w", str(scored_workspace), "--event", "dog", "--occurrences", output_flag, *limit])
    stdout, stderr = capsys.readouterr()
    assert ROW_COUNTERS[output_flag](stdout) == row_count
    assert stderr.count(f"Showing {row_count} of 135 rows. Use --all") == (row_count < 135)


def test_search_all_returns_every_row(scored_workspace, caplog):
    hits = medspark.search(scored_workspace, event="dog", all=True)
    assert (hits["id"].to_pylist(), caplog.text) == ([f"v{index}" for index in reversed(range(135))], "")
    assert medspark.search(scored_workspace, event="dog") == hits[:20]
    assert "Showing 20 of 135 rows" in caplog.text
    with pytest.raises(medspark.UserError, match="top=5 cannot be combined with all=True"):
        medspark.search(scored_workspace, event="dog", top=5, all=True)


@pytest.mark.parametrize("occurrences", [False, True])
def test_like_reports_truncation(indexed, monkeypatch, occurrences):
    monkeypatch.setattr("medspark.retrieval.searchers.moments._COPY_CANDIDATE_COUNT", 1)
    query = {"like": "siren-020", "occurrences": occurrences}
    hits = medspark.search(indexed, all=True, **query)
    assert len(hits) == 42 or occurrences
    for top in (3, len(hits) - 1, len(hits)):
        first_hits = medspark.search(indexed, top=top, **query)
        assert first_hits == hits[:top]
        assert (b"truncated" in (first_hits.schema.metadata or {})) == (top < len(hits))


def test_like_id_prints_no_traceback(corpus, indexed):
    result = run_cli("search", "-w", indexed, "--like", (corpus[0] / "siren-020.mp4").as_uri(), "--all")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    "like", ["a\0b", "\udce9.mp4", "x" * 300, "file:///%E9", "file://host/siren-020.mp4"], ids=ascii
)
def test_like_rejects_invalid_names(indexed, like):
    with pytest.raises(medspark.UserError, match=r"^like: "):
        medspark.search(indexed, like=like)


def test_like_reads_non_utf8_file_name(corpus, indexed, tmp_path):
    clip = shutil.copy(corpus[0] / "siren-020.mp4", tmp_path / os.fsdecode(b"caf\xe9.mp4"))
    assert medspark.search(indexed, like=clip, unlabelled=True)["uri"][0].as_py().endswith("siren-020.mp4")
