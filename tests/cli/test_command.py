"""Command-line errors, help and settings. No test here starts a JVM."""

import inspect
import os
import pty
import re
import shutil
import subprocess
import sys
from annotationlib import Format
from contextlib import suppress

import pytest
from support import ENV, ROOT, as_flags, make_sine_wave, run_cli, write_wav

import medspark
from medspark.cli import main
from medspark.cli.display import format_metrics, format_table
from medspark.cli.group import cli
from medspark.config import load_settings, parse_assignment
from medspark.core.errors import UserError
from medspark.features.settings import FeatureSettings
from medspark.workspace.workspace import Workspace


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("indx", "nearest is 'index'"),
        ("index videos", "Missing option '-w' / '--workspace'"),
        ("", "Missing command"),
        ("train -w ws", "Missing option '--labels'"),
        ("score -w ws --prune", "No such option"),
        ("search -w ws --like videos/a.wav --start 1:30 --end 80", "--end must come after --start"),
        ("search -w ws --event parade --csv --json", "either --csv or --json"),
        ("status -w ws --set sed=1", "nearest is 'seed'"),
        ("index absent -w new", "no such folder"),
        ("index videos -w new --set bow.sdae.epoch=3", "nearest is 'bow.sdae.epochs'"),
        ("index videos -w new --set ranks=3", "nearest is 'training.ranks'"),
        ("index videos -w new --set training.ranks=0", "training.ranks=0"),
        ("index videos -w new --set oops", "key=value"),
        ("index videos -w new --config absent.toml", "cannot be read as TOML"),
        ("index videos -w ws --set features.music_segments=all", "was indexed with features.music_segments=spread"),
        ("index videos -w videos/a.wav", "is a file"),
        ("run videos -w new --labels absent.csv", "no such file"),
        ("run videos -w new --labels labels.csv --detector bag", "Unknown detector 'bag'"),
        ("train -w new --labels labels.csv", "is not a workspace"),
        ("train -w ws --labels labels.csv", "has no videos yet"),
        ("score -w ws", "has no model yet"),
        ("search -w ws --event parade", "has no model yet"),
        ("search -w ws", "one of --sound NAME, --like FILE and --event NAME"),
        ("search -w ws --like videos/a.wav --start 5 --end 2", "--end must come after --start"),
        ("search -w ws --like videos/a.wav --like b.wav --start 1", "go with a single --like"),
        ("search -w ws --like videos/a.wav", "has no videos with sound yet"),
        ("search -w ws --like videos/a.wav --name none", "labels take it for background"),
        ("search -w ws --sound Dog", "--encoder yamnet"),
        ("sounds -w ws", "--encoder yamnet"),
        ("detect videos/a.wav -w ws --sound Dog", "--encoder yamnet"),
        ("search -w ws --event parade --event siren", "--event only once"),
        ("search -w ws --event parade --min-score 50", "no score is above 1"),
        ("detect videos/a.wav -w ws", "has no model yet"),
        ("index videos -w new --only labels.csv --prune", "give one of them"),
        ("status -w new", "is not a workspace"),
    ],
)
def test_main_prints_one_line_and_exits_2_when_input_is_invalid(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_wav(tmp_path / "videos" / "a.wav", make_sine_wave())
    (tmp_path / "labels.csv").write_text("path,event\na.wav,hum\n")
    Workspace.open("ws", create=True)
    with pytest.raises(SystemExit) as exit_info:
        main(arguments.split())
    out, err = capsys.readouterr()
    assert (exit_info.value.code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not (tmp_path / "new").exists()


def test_index_prints_one_line_when_java_is_missing(tmp_path):
    write_wav(tmp_path / "a.wav", make_sine_wave())
    env_without_java = {**ENV, "JAVA_HOME": str(tmp_path)}
    make_result = subprocess.run(["make", "-s", "demo"], cwd=ROOT, env=env_without_java, capture_output=True, text=True)
    for result in (run_cli("index", tmp_path, "-w", tmp_path / "ws", env=env_without_java), make_result):
        assert result.returncode == 2
        assert "apt install openjdk-17" in result.stderr.splitlines()[-1]
        assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("modules", "forbidden_modules"),
    [
        ("cli.group", "pyspark pyarrow numpy pydantic"),
        ("retrieval.search commands.status exporting.export", "pyspark torch numba av"),
        ("retrieval.detect detectors.mil.detector", "pyspark torch sklearn av"),
        ("indexing.index indexing.task decoding.worker", "torch sklearn librosa"),
        ("decoding.worker", "pyarrow pyspark"),
        ("scoring.model_assembly detectors.bow.detector", "torch sklearn pyspark"),
    ],
)
def test_modules_avoid_slow_imports(modules, forbidden_modules):
    script = "".join(f"import medspark.{name}\n" for name in modules.split()) + "import sys; print(*sys.modules)"
    assert not set(subprocess.check_output([sys.executable, "-c", script], text=True).split()) & set(
        forbidden_modules.split()
    )


@pytest.mark.parametrize("name", cli.commands)
def test_command_help_includes_example(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"Example: medspark {name}" in capsys.readouterr().out


def test_help_lists_commands_in_sections(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["-h"])
    assert re.search(
        r"Everyday:.* search .*Cluster stages:.* train-dnn .*Upkeep:.* compact ", capsys.readouterr().out, re.S
    )


@pytest.mark.parametrize("name", sorted(set(cli.commands) - {"search", "serve"}))
def test_options_match_function_keywords(name):
    keywords = inspect.signature(cli.commands[name].load_function(), annotation_format=Format.STRING).parameters
    common = {"config", "assignments", "detectors", "json", "csv"}
    assert {option.name for option in cli.commands[name].params} - common <= set(keywords)


def test_main_exits_130_when_interrupted(monkeypatch, capsys):
    def raise_interrupt(**_):
        raise KeyboardInterrupt

    monkeypatch.setattr(medspark, "score", raise_interrupt)
    with pytest.raises(SystemExit, match="130"):
        main(["score", "-w", "ws"])
    assert capsys.readouterr().err.startswith("Error: Interrupted.")


@pytest.mark.parametrize("argument", ["config", "--help"])
def test_main_exits_silently_when_pipe_is_closed(argument):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([sys.executable, "-m", "medspark", argument], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


def test_format_metrics_omits_nist_measures():
    overall = {
        "map": 0.5,
        "map_interval": [0.4, 0.6],
        "chance_map": 0.1,
        "auc": 0.9,
        "accuracy": 0.8,
        "r0": 0.2,
        "ndc": 0.3,
        "recall": 0.7,
        "false_alarms_per_hour": 1.5,
    }
    points = [{"precision": 0.9, "reason": "too few labels", "missing_positives": 2, "missing_negatives": 340}]
    events = {
        "dog": {**overall, "positives": 3, "ap": 0.5, "threshold": 0.6, "prior": 0.01, "operating_points": points}
    }
    result = {"detectors": {"bow": {**overall, "events": events}}, "examples": 9, "protocol": "split"}
    text = "\n".join(format_metrics({**result, "prior": 0.01, "report": "r.html"}))
    assert re.search(r"bow +0.500 +0.400 to 0.600 +0.900 +0.800 +0.700 +1.500\n", text)
    assert "too few labels: needs 2 more positives and 340 more negatives" in text
    assert not re.search("R0|NDC", text)


def test_load_settings_applies_defaults_then_file_then_keys():
    keys = dict(map(parse_assignment, ["bow.svr.models=7", "bow.sdae.layers=50,5", "bow.codebook.seeding=sample"]))
    settings = load_settings({"config": ROOT / "conf" / "amid-3.toml", "settings": keys})
    bow = settings.bow
    assert (bow.svr.models, bow.sdae.layers, bow.codebook.seeding) == (7, (50, 5), "sample")
    assert (bow.svr.divergence, bow.sdae.epochs, settings.index.max_hours) == ("jsd", 500, 12)


def test_presets_match_published_experiments():
    presets = [load_settings({"config": ROOT / "conf" / f"amid-{index}.toml"}) for index in range(1, 6)]
    assert [(s.bow.sdae.enabled, s.bow.svr.divergence, s.corpus.leave_out_music) for s in presets] == [
        (False, "jsd", True),
        (False, "wjsd", True),
        (True, "jsd", True),
        (True, "wjsd", False),
        (True, "wjsd", True),
    ]


def test_workspace_retains_feature_settings_and_rejects_newer_format(tmp_path):
    Workspace.open(tmp_path, FeatureSettings(music_segments="all"), create=True)
    assert Workspace.open(tmp_path, FeatureSettings()).features.music_segments == "all"
    (tmp_path / "workspace.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="newer medspark"):
        Workspace.open(tmp_path)


def test_workspace_rejects_directory_with_reserved_subdirectory(tmp_path):
    (tmp_path / "models").mkdir()
    with pytest.raises(UserError, match="already has a 'models'"):
        Workspace.open(tmp_path, create=True)


def test_format_table_escapes_control_characters():
    assert list(format_table(["event"], [["[red]a\x1b[2J\n"]]))[1] == "[red]a\\x1b[2J\\n"


def test_config_output_round_trips(tmp_path, capsys):
    options = {"config": ROOT / "conf" / "amid-3.toml", "settings": {"corpus.research_set": 'a "b" é😀\\.csv'}}
    with pytest.raises(SystemExit, match="0"):
        main(["config", "--config", str(options["config"]), *as_flags(options["settings"])])
    (tmp_path / "printed.toml").write_text(capsys.readouterr().out)
    assert load_settings({"config": tmp_path / "printed.toml"}).model_dump() == load_settings(options).model_dump()


def test_progress_bars_share_display_when_nested():
    program = """
import logging
from medspark.core.progress import track_progress
logging.getLogger("medspark").setLevel("INFO")
with track_progress("first", 2, "steps"), track_progress("second", 3, "steps"):
    pass
"""
    reader, terminal = pty.openpty()
    subprocess.run([sys.executable, "-c", program], stderr=terminal, env={**ENV, "TERM": "xterm"}, check=True)
    os.close(terminal)
    output = ""
    with open(reader, errors="replace") as screen, suppress(OSError):  # A closed terminal raises OSError.
        while character := screen.read(1):
            output += character
    assert re.search(r"first.*0/2.*\nsecond.*0/3", output)
    assert output.rfind("\x1b[?25h") > output.rfind("\x1b[?25l")  # The cursor is visible again.


def test_kernels_compile_when_cache_directory_is_unwritable(tmp_path):
    package = shutil.copytree(ROOT / "medspark", tmp_path / "medspark", ignore=shutil.ignore_patterns("__pycache__"))
    for directory in [package, *package.glob("**/")]:
        (directory / "__pycache__").touch()  # Unlike permissions, a file with this name also blocks root.
    env = {name: value for name, value in ENV.items() if name not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    program = """
import numpy, medspark.audio.decode, medspark.features.extract
import medspark.detectors.mil.detector, medspark.detectors.bow.detector
from medspark.features import segments
print(segments.__file__, segments.append_deltas(numpy.arange(9, dtype="f")[:, None], 1, 4, 5)[0, 1].round(3))
"""
    arguments = [sys.executable, "-c", program]
    output = subprocess.check_output(arguments, cwd=tmp_path, env={**env, "HOME": os.devnull}, text=True)
    assert output.split() == [str(package / "features" / "segments.py"), "1.0"]
