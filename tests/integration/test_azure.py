"""Sources and workspaces in Azure's blob storage, against Microsoft's emulator Azurite, on loopback."""

import base64
import os
import shutil
import subprocess

import pytest
from support import FAST_TRAINING_SETTINGS, find_free_port, get_index_counts, wait_until
from test_s3 import is_listening

import medspark
from medspark.core import object_stores
from medspark.core.location import Location

ACCOUNT, KEY = "dummyaccount", base64.b64encode(b"dummy-key-7c1f").decode()
VIDEOS_URI, WORK_URI = f"abfss://videos@{ACCOUNT}.dfs.core.windows.net", "abfs://work"


@pytest.fixture
def azure(spark, tmp_path, monkeypatch):
    if not shutil.which("azurite-blob"):
        pytest.skip("needs Azurite on the PATH: npm install --global azurite")
    port = find_free_port()
    variables = {
        "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
        "AZURE_STORAGE_ACCOUNT_KEY": KEY,
        "AZURE_STORAGE_ENDPOINT": f"http://127.0.0.1:{port}/{ACCOUNT}",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setitem(spark.environment, name, value)  # Spark starts new workers for a new environment
    arguments = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), "--disableTelemetry"]
    arguments += ["--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    env = {**os.environ, "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    with subprocess.Popen(arguments, cwd=tmp_path, env=env, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_listening(port))
            for container in ("videos", "work"):
                Location.parse(WORK_URI).filesystem.create_dir(container)
            yield
        finally:
            server.kill()
            object_stores.open_store.cache_clear()


def test_pipeline_runs_on_azure(azure, corpus):
    # The emulator is slow, so only every second video is uploaded.
    paths_by_name = {f"in/{path.name[:3]} #%é/{path.name}": path for path in sorted(corpus[0].iterdir())[::2]}
    header, *rows = corpus[1].read_bytes().splitlines(keepends=True)
    table = b"".join([header, *sorted(rows)[::2]])
    for name, path in paths_by_name.items():
        (Location.parse(VIDEOS_URI) / name).write(path.read_bytes())
    (Location.parse(VIDEOS_URI) / "list.csv").write("\n".join(["path", *paths_by_name]).encode())
    (Location.parse(WORK_URI) / "labels.csv").write(table)
    workspace = f"{WORK_URI}/my space"

    result = medspark.run(
        f"{VIDEOS_URI}/in",
        workspace,
        labels=f"{WORK_URI}/labels.csv",
        settings=FAST_TRAINING_SETTINGS,
        detectors=["bow"],
    )
    assert result["index"]["statuses"]["ok"] == 21
    assert get_index_counts(medspark.index(f"{VIDEOS_URI}/list.csv", workspace)) == (0, 21, 0)
    assert medspark.compact(workspace, keep_hours=0, keep_models=1, keep_days=0)["deleted"] > 0
    assert medspark.export(workspace, out=f"{WORK_URI}/out.csv")["rows"] == 21 * 3
    (hit,) = medspark.search(workspace, event="siren", top=1).to_pylist()
    assert hit["id"].startswith(f"abfs://videos@{ACCOUNT}.dfs.core.windows.net/in/sir #%é/siren")
    assert sorted(child.base_name for child in Location.parse(WORK_URI).list_directory()) == [
        "labels.csv",
        "my space",
        "out.csv",
    ]

    # Azure truncates a blob when it is opened for writing, so a killed run could lose its record or its model.
    labels = Location.parse(WORK_URI) / "labels.csv"
    with pytest.raises(TypeError):
        labels.write(None)
    assert labels.read() == table

    table = medspark.workspace.workspace.Workspace.open(workspace).index
    first_snapshot, second_snapshot = table.load_snapshot(), table.load_snapshot()
    table.commit_files(first_snapshot, [], first_snapshot.files)
    with pytest.raises(medspark.workspace.table.ConflictError):
        table.commit_files(second_snapshot, second_snapshot.files, [])
