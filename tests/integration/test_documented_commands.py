"""Run the commands and programs of the README, the tutorial and the workspace page verbatim."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import ENV, ROOT, assert_succeeded

from medspark.cli import main
from medspark.commands.synthetic_corpus import make_corpus


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def iter_commands(encoder):
    """Yield each distinct documented command. If `encoder` is None, skip the commands that need YAMNet."""
    lines = [
        line
        for page in ("README.md", "docs/tutorial.md")
        for line in "".join(read_code_blocks(page, "sh")).splitlines()
    ]
    for line in dict.fromkeys(line.partition(" #")[0].strip() for line in lines):
        if not line.startswith(("make ", "source ")) and (encoder or not re.search(r"--sound | sounds ", line)):
            line = line.replace("--encoder yamnet", f"--encoder {shlex.quote(str(encoder))}" if encoder else "")
            yield line.replace("spark://HOST:7077", "local[2]")


def test_documented_commands_succeed(spark, tmp_path, monkeypatch, capsys):
    env = {**ENV, "MEDSPARK_YAMNET_URL": "unreachable://nothing-may-be-downloaded"}
    monkeypatch.setenv("MEDSPARK_YAMNET_URL", env["MEDSPARK_YAMNET_URL"])
    data = os.environ.get("MEDSPARK_TEST_DATA")
    encoder = data and Path(data, "yamnet", "yamnet.tflite").resolve()
    monkeypatch.chdir(tmp_path)

    def run_in_process(line):
        """Run the command line in this process, to reuse its Spark context, and return its stdout."""
        with pytest.raises(SystemExit) as exit_info:
            main(shlex.split(line)[1:])
        output, errors = capsys.readouterr()
        assert exit_info.value.code == 0, errors
        return output

    def run_subprocess(*arguments):
        return assert_succeeded(subprocess.run(arguments, cwd=tmp_path, env=env, capture_output=True, text=True))

    def read_first_output_line(command_line):
        with subprocess.Popen(
            shlex.split(command_line), cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True
        ) as process:
            line = process.stdout.readline()
            process.terminate()
            return line

    make_corpus(tmp_path, videos_per_event=11, background_count=12, unlabelled_per_class=1)
    (tmp_path / "jobs").symlink_to(ROOT / "jobs")
    outputs = {}
    for line in iter_commands(encoder):
        if line.startswith("medspark serve "):  # tests/web covers the page
            assert read_first_output_line(line).startswith("Open http://127.0.0.1:")
        else:
            outputs[line] = run_in_process(line) if line.startswith("medspark ") else run_subprocess("bash", "-c", line)
    searches = [
        text.splitlines()[1]
        for line, text in outputs.items()
        if re.match(r"medspark (search|detect) ", line) and "--sound" not in line  # YAMNet detects only real sirens
    ]
    assert len(searches) == 5
    assert all("siren-" in top_hit for top_hit in searches)
    assert "siren-" in (tmp_path / "detections.csv").read_text()
    assert "siren" in next((tmp_path / "tracks").glob("siren-*")).read_text()

    programs = [*read_code_blocks("README.md", "python"), *read_code_blocks("docs/workspace.md", "python")]
    stdout = run_subprocess(sys.executable, "-c", "\n".join(programs))
    assert re.search(r"\(\d+, 291\).*\| +1\d\|", stdout, re.S)
    if not encoder:
        pytest.skip("the commands that need YAMNet did not run, and the others passed: set MEDSPARK_TEST_DATA")
