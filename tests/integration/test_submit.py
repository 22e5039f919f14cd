"""Test spark-submit, with executors in separate JVMs."""

import json

import pytest
from support import FAST_TRAINING_SETTINGS, ROOT, as_flags, assert_succeeded, run_cli, run_spark_submit

import medspark

pytestmark = pytest.mark.spark

# One application runs every job, since starting its three JVMs takes longer than any of them.
# test_standalone.py submits jobs one at a time.
STAGES_SCRIPT = """
import runpy, sys
from pathlib import Path
from medspark.spark.session import open_spark_context

jobs, videos, labels, workspace, *flags = sys.argv[1:]

def run_job(job, *arguments):
    sys.argv[1:] = [*arguments, "-w", workspace]
    try:
        runpy.run_path(f"{jobs}/{job}.py", run_name="__main__")
    except SystemExit as error:
        assert not error.code, job

with open_spark_context("stages"):
    run_job("index", videos, *flags)
    for job, output_pattern in (
        ("train_sdae", "bases/sdae-*"),
        ("build_codebook", "bases/codebook-*"),
        ("train_dnn", "fits/dnn-*"),
        ("fit_events", "fits/bow-*"),
    ):
        assert not list(Path(workspace).glob(output_pattern)), job
        run_job(job, "--labels", labels, *flags)
        assert list(Path(workspace).glob(output_pattern)), job
    run_job("score")
"""


def test_stage_jobs_match_run_command(corpus, tmp_path):
    videos, labels = corpus
    run_workspace, staged_workspace = tmp_path / "whole", tmp_path / "staged"
    flags = as_flags(FAST_TRAINING_SETTINGS)
    process = run_cli("run", videos, "--labels", labels, "-w", run_workspace, "--json", *flags)
    expected = json.loads(assert_succeeded(process))
    assert "WARN" not in process.stderr

    (tmp_path / "stages.py").write_text(STAGES_SCRIPT)
    assert_succeeded(run_spark_submit(tmp_path / "stages.py", ROOT / "jobs", videos, labels, staged_workspace, *flags))

    assert json.loads((staged_workspace / "metrics" / "latest.json").read_text())["detectors"] == expected["detectors"]
    hits = json.loads(
        assert_succeeded(run_cli("search", "-w", run_workspace, "--event", "siren", "--top", 50, "--json"))
    )
    staged_hits = medspark.search(staged_workspace, event="siren", top=50)
    assert staged_hits["id"].to_pylist() == [hit["id"] for hit in hits]
    assert staged_hits["score"].to_pylist() == pytest.approx([hit["score"] for hit in hits], abs=1e-5)
    assert "42 videos: 42 ok" in assert_succeeded(run_cli("status", "-w", staged_workspace))
