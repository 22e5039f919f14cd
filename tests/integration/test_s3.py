"""Sources and workspaces on an S3-compatible server (moto's), on loopback."""

import json
import socket
import subprocess
import sys

import boto3
import pytest
from botocore.exceptions import ClientError
from support import ENV, FAST_TRAINING_SETTINGS, assert_succeeded, find_free_port, wait_until

pytestmark = pytest.mark.spark

KEY, SECRET = "dummy-key-7c1f", "dummy-secret-93ab"
# One process, and so one JVM, whose workers have the store's settings in their environment.
PIPELINE_SCRIPT = """
import json, logging, sys, medspark
from medspark.spark.session import open_spark_context
from medspark.core.location import Location
from medspark.web.app import create_app
from medspark.web.app_state import AppState
from werkzeug.test import Client
logging.basicConfig(level=logging.INFO)
ws, options = "s3://work/my space", {"settings": json.loads(sys.argv[2]), "detectors": ["bow"]}
with open_spark_context("s3"):
    results = {"run": medspark.run("s3://videos/in", ws, labels=sys.argv[1], **options)}
    open(sys.argv[3], "a").write("LATER\\n")
    results["directory"] = medspark.index("s3a://videos/in/", ws)
    results["manifest"] = medspark.index("s3://videos/list.csv", ws)
    results["compact"] = medspark.compact(ws, keep_hours=0)
results["export"] = medspark.export(ws, out="s3://work/out.csv")
results["hits"] = medspark.search(ws, event="siren", top=3).to_pylist()
results["regions"] = [Location.parse(uri).filesystem.region for uri in ("s3://videos", ws)]
page, hit = Client(create_app(AppState(ws, {}), "token")), results["hits"][0]
review = "/token/api/reviews/" + page.post("/token/api/moments", json=hit).json["key"]
page.put(f"{review}/verdict", json={"span": hit, "verdict": "yes"})
results["verdicts"] = [record["id"] for record in page.get(review).json["verdicts"]]
open(sys.argv[3], "a").write("PLAYING\\n")
results["played"] = page.get("/token/api/sound.wav", query_string=hit).data[:4].decode()
print(json.dumps(results))
"""


@pytest.fixture
def store(tmp_path):
    port = find_free_port()
    with (
        open(tmp_path / "requests.log", "a") as log,
        subprocess.Popen(
            [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], stdout=log, stderr=log
        ) as server,
    ):
        try:
            wait_until(lambda: is_listening(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_pipeline_runs_on_s3(store, corpus, tmp_path):
    client = boto3.client("s3", "us-east-1", endpoint_url=store, aws_access_key_id=KEY, aws_secret_access_key=SECRET)
    for bucket, region in (("videos", "us-west-2"), ("work", "eu-north-1")):
        client.create_bucket(Bucket=bucket, CreateBucketConfiguration={"LocationConstraint": region})
    keys = {f"in/{path.name[:3]} #%é/{path.name}": path for path in corpus[0].iterdir()}
    for key, path in keys.items():
        client.upload_file(str(path), "videos", key)
    client.put_object(Bucket="videos", Key="list.csv", Body="\n".join(["path", *keys]).encode())
    with pytest.raises(ClientError, match="PreconditionFailed"):  # commits depend on conditional writes
        client.put_object(Bucket="videos", Key="list.csv", Body=b"", IfNoneMatch="*")

    env = {name: value for name, value in ENV.items() if not name.startswith("AWS_")}
    env |= {"AWS_ENDPOINT_URL": store, "AWS_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
    # The keys are in a profile. A client that ignored it would query this server for metadata, and fail.
    (tmp_path / "keys").write_text(f"[nightly]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
    env |= {"AWS_PROFILE": "nightly", "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "keys"), "MEDSPARK_DEBUG": "1"}
    env |= dict.fromkeys(("AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT"), f"{store}/no-metadata")
    arguments = [
        sys.executable,
        "-c",
        PIPELINE_SCRIPT,
        corpus[1],
        json.dumps(FAST_TRAINING_SETTINGS),
        tmp_path / "requests.log",
    ]
    process = subprocess.run(arguments, env=env, capture_output=True, text=True, timeout=500)
    results = json.loads(assert_succeeded(process))

    assert (
        results["run"]["index"]["statuses"]["ok"]
        == results["directory"]["unchanged"]
        == results["manifest"]["unchanged"]
        == 42
    )
    assert ".mp4" not in (tmp_path / "requests.log").read_text().partition("LATER")[2].partition("PLAYING")[0]
    assert "no-metadata" not in (tmp_path / "requests.log").read_text()
    assert results["regions"] == ["us-west-2", "eu-north-1"]
    assert results["compact"]["deleted"] > 0
    assert results["export"]["rows"] == 42 * 3
    assert all(hit["id"].startswith("s3://videos/in/sir #%é/siren") for hit in results["hits"])
    assert (results["verdicts"], results["played"]) == ([results["hits"][0]["id"]], "RIFF")
    names = [entry["Key"] for entry in client.list_objects_v2(Bucket="work")["Contents"]]
    assert all(name.startswith(("my space/", "out.csv")) for name in names)
    stored = b"".join(client.get_object(Bucket="work", Key=name)["Body"].read() for name in names)
    for secret in (KEY, SECRET):
        assert secret.encode() not in stored + (process.stdout + process.stderr).encode()
