"""Check docker/ and conf/ without a Docker engine or a cluster manager."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import yaml
from support import ROOT, assert_succeeded

from medspark.config import load_settings
from medspark.core.errors import UserError


@pytest.mark.parametrize("path", sorted(ROOT.glob("conf/*.toml")), ids=lambda path: path.name)
def test_preset_loads_by_name_from_any_directory_and_differs_from_defaults(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_settings({"config": path.stem}) == load_settings({"config": path}) != load_settings({})


def test_config_file_extends_preset_and_overrides_preset_of_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "amid-2").write_text('extends = "amid-1"\nseed = 7')
    (tmp_path / "amid-1").mkdir()
    assert load_settings({"config": "amid-2"}) == load_settings({"config": "amid-1", "settings": {"seed": 7}})
    with pytest.raises(UserError, match=r"amid-9 is neither a file nor a preset\. The presets are amid, amid-1, "):
        load_settings({"config": "amid-9"})


def test_wheel_contains_presets_properties_and_jobs(tmp_path):
    source = tmp_path / "source"  # a copy, so that files of an earlier build cannot be included
    for name in ("medspark", "conf", "jobs"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]  # builds the sdist first
    assert_succeeded(subprocess.run(build, capture_output=True, text=True))
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        for file in (*ROOT.glob("conf/*.toml"), *ROOT.glob("conf/spark/*"), *ROOT.glob("jobs/*.py")):
            assert wheel.read(f"medspark/{file.relative_to(ROOT)}") == file.read_bytes()


def test_documented_properties_file_commands_load_spark_defaults():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("docker/*"), *ROOT.glob("conf/spark/*")]
    commands = [line for page in pages for line in re.findall(r"spark-submit .*--properties-file .*", page.read_text())]
    assert len(commands) >= 4
    assert [line for line in commands if "--load-spark-defaults" not in line] == []


def test_deployment_references_only_existing_files():
    text = "".join(path.read_text() for pattern in ("docker/*", "conf/spark/*") for path in ROOT.glob(pattern))
    referenced_paths = re.findall(r"/opt/medspark/([\w/.-]+)", text) + re.findall(r"&& (scripts/\S+)", text)
    assert len(referenced_paths) > 5
    for name in referenced_paths:
        assert os.access(ROOT / name, os.X_OK if name.endswith(".sh") else os.R_OK), name


def test_image_is_not_root_and_compose_publishes_only_on_loopback():
    assert re.findall(r"^USER (\S+)", (ROOT / "docker" / "Dockerfile").read_text(), re.M) == ["185"]
    services = yaml.safe_load((ROOT / "docker" / "compose.yaml").read_text())["services"]
    assert set(services) == {"store", "master", "worker-1", "worker-2"}
    assert all(port.startswith("127.0.0.1:") for service in services.values() for port in service.get("ports", []))


def run_with_stub_executable(tmp_path, name, body, arguments, **variables):
    (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
    (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", **variables}
    return subprocess.run(arguments, env=env, capture_output=True, text=True)


def test_cronjob_scores_when_indexing_fails(tmp_path):
    job = yaml.safe_load((ROOT / "docker" / "cronjob.yaml").read_text())["spec"]["jobTemplate"]["spec"]
    arguments = job["template"]["spec"]["containers"][0]["args"]
    result = run_with_stub_executable(
        tmp_path, "spark-submit", 'echo "$@"; case "$*" in *index.py*) exit 1; esac', arguments
    )
    assert (result.returncode, re.findall(r"jobs/(\w+)", result.stdout)) == (1, ["compact", "index", "score"])


def test_cronjob_deadline_precedes_next_run():
    cronjob = yaml.safe_load((ROOT / "docker" / "cronjob.yaml").read_text())["spec"]
    # The day on which daylight saving time starts has 23 hours.
    assert cronjob["jobTemplate"]["spec"]["activeDeadlineSeconds"] < 23 * 3600


def test_gpu_discovery_script_lists_addresses(tmp_path):
    result = run_with_stub_executable(
        tmp_path, "nvidia-smi", "echo 0; echo 1", [ROOT / "conf" / "spark" / "find-gpus.sh"]
    )
    assert json.loads(result.stdout) == {"name": "gpu", "addresses": ["0", "1"]}


def test_entrypoint_starts_kubernetes_executor(tmp_path):
    script = ROOT / "docker" / "entrypoint.sh"
    variables = dict.fromkeys(set(re.findall(r'"\$(SPARK_\w+)', script.read_text())) | {"SPARK_HOME"}, "x")
    result = run_with_stub_executable(
        tmp_path,
        "java",
        'printf "%s|" "$@"',
        [script, "executor"],
        **variables,
        SPARK_JAVA_OPT_10="-Db",
        SPARK_JAVA_OPT_2="-Da=1 2",
    )
    assert result.stdout.startswith("-Da=1 2|-Db|-Xmsx|")
    assert "KubernetesExecutorBackend|--driver-url|x|" in result.stdout
