"""No credential reaches an error, a log or a stored record. The stores are mocks on loopback."""

import io
import json
import subprocess
import sys
import traceback

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mock_stores import serve_store
from support import extract_features, make_sine_wave, write_wav

import medspark
from medspark.cli import main
from medspark.core.location import Location
from medspark.core.object_stores import iter_s3_listing
from medspark.engine.run import start_run
from medspark.workspace import runs
from medspark.workspace.workspace import Workspace

SECRETS = ("dummySasSignature", "dummySessionToken")
LEAKED_MESSAGE = "GetProperties for 'https://a.blob.core.windows.net/c/a.mp4?sp=r&sig=dummySasSignature%3D' failed"
REDACTED_MESSAGE = "GetProperties for 'https://a.blob.core.windows.net/c/a.mp4?sp=r&sig=REDACTED' failed"


def assert_redacted(text):
    assert "REDACTED" in text
    assert not [secret for secret in SECRETS if secret in text]


def make_parquet(row_count=3):
    pq.write_table(pa.table({"value": range(row_count)}), content := io.BytesIO(), row_group_size=1000)
    return content.getvalue()


@pytest.mark.parametrize(
    "template",
    [
        "https://a.blob.core.windows.net/c/b?se=2030-01-01&sig={}&sp=r",
        "<Url>/c/b?sp=r&amp;sig={}</Url>",
        "AccountName=a;AccountKey={};EndpointSuffix=core.windows.net",
        "Authorization: SharedKey account:{}",
        "The MAC signature found in the HTTP request '{}' is not the same",
        "https://b.s3.amazonaws.com/k?X-Amz-Security-Token={0}&X-Amz-Signature={0}.",
        "AWS4-HMAC-SHA256 Credential={0}, SignedHeaders=host, Signature={0}",
        "<CanonicalRequest>GET\nx-amz-security-token:{0}\n</CanonicalRequest><Token-0>{0}</Token-0>",
        "https://storage.googleapis.com/b/k?X-Goog-Signature={0}&access_token={0}",
        "Authorization: Bearer {}",
        '{{"access_token": "{}", "expires_in": 3599}}',
    ],
)
@given(secret=st.from_regex(r"[A-Za-z0-9+/%_-]{4,40}={0,2}", fullmatch=True))
def test_redaction_replaces_only_secret(template, secret):
    from medspark.core.credentials import redact_credentials

    expected = template.format("REDACTED")
    assert redact_credentials(template.format(secret)) == redact_credentials(expected) == expected


def test_redaction_keeps_ordinary_text(monkeypatch):
    from medspark.core.credentials import redact_credentials

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    text = "s3://test/design=2/sig=3/The Ring Bearer arrives.mp4: the signature is invalid"
    assert redact_credentials(text) == text


@pytest.mark.parametrize(
    "operation",
    [
        Location.get_file_info,
        Location.read,
        Location.list_directory,
        Location.delete_recursively,
        lambda file: file.write(b"a"),
        lambda file: pq.read_metadata(file.path, filesystem=file.filesystem),
    ],
)
def test_location_error_redacts_sas_token(operation, monkeypatch):
    with serve_store("abfs", monkeypatch) as server, pytest.raises(OSError) as error_info:
        server.reject_requests(403)
        operation(Location.parse("abfs://bucket/a"))
    assert_redacted("".join(traceback.format_exception(error_info.value)))


def test_scan_error_redacts_token_when_token_expires(monkeypatch):
    with serve_store("abfs", monkeypatch) as server:
        server.put_object("a.parquet", make_parquet())
        dataset = pyarrow.dataset.dataset(["bucket/a.parquet"], filesystem=Location.parse("abfs://bucket").filesystem)
        assert dataset.to_table()["value"].to_pylist() == [0, 1, 2]
        server.reject_requests(403, "^GET")
        with pytest.raises(OSError) as error_info:
            dataset.to_table()
    assert_redacted("".join(traceback.format_exception(error_info.value)))


def test_process_exits_cleanly_during_scan_with_sas_token(monkeypatch):
    program = """
import pyarrow.dataset
from medspark.core.location import Location
filesystem = Location.parse("abfs://bucket").filesystem
batches = pyarrow.dataset.dataset(["bucket/a.parquet"] * 200, filesystem=filesystem).to_batches()
print(len(next(batches)))
"""
    with serve_store("abfs", monkeypatch) as server:
        server.put_object("a.parquet", make_parquet(20_000))
        process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stdout, process.stderr) == (0, "1000\n", "")


@pytest.mark.parametrize(
    "list_directory", [Location.list_directory, lambda root: list(iter_s3_listing(root.path, recursive=True))]
)
def test_listing_error_redacts_session_token_in_response(list_directory, monkeypatch):
    with serve_store("s3", monkeypatch) as server, pytest.raises(OSError) as error_info:
        server.reject_requests(403, "^GET")
        list_directory(Location.parse("s3://bucket/videos"))
    assert_redacted("".join(traceback.format_exception(error_info.value)))


def test_failure_reason_has_no_credentials(monkeypatch, tmp_path):
    with serve_store("abfs", monkeypatch) as server:
        server.put_object("a.wav", write_wav(tmp_path / "a.wav", make_sine_wave()).read_bytes())
        server.reject_requests(403, "^GET")
        decode_result = extract_features("abfs://bucket/a.wav")
    assert (decode_result.status, decode_result.is_transient) == ("failed", True)
    assert_redacted(decode_result.reason)


def test_command_prints_no_credentials(monkeypatch, capsys):
    def raise_error(**keywords):
        raise OSError(LEAKED_MESSAGE)

    monkeypatch.setattr(medspark, "score", raise_error)
    with pytest.raises(SystemExit, match="1"):
        main(["score", "-w", "ws"])
    assert capsys.readouterr().err == f"Error: {REDACTED_MESSAGE}\n"


def test_run_record_has_no_credentials(tmp_path):
    with pytest.raises(OSError) as error_info, start_run("index", tmp_path, {}, create=True) as run:
        run.add_warnings([LEAKED_MESSAGE])
        run.record_result({"failures": [{"uri": "s3://bucket/a?sig=name", "reason": LEAKED_MESSAGE}]})
        raise OSError(LEAKED_MESSAGE)
    record = json.loads((tmp_path / "runs" / "latest-index.json").read_text())
    assert [str(error_info.value), record["error"], *record["notes"]] == [REDACTED_MESSAGE] * 3
    assert record["failures"] == [{"uri": "s3://bucket/a?sig=name", "reason": REDACTED_MESSAGE}]


def test_run_record_of_earlier_release_is_redacted(tmp_path):
    workspace, run_id = Workspace.open(tmp_path, create=True), "20270101T000000Z-abcdef"
    files = [workspace.get_directory("runs") / f"{name}.json" for name in (run_id, "latest-index")]
    for file in files:
        file.write_json({"run": run_id, "error": LEAKED_MESSAGE})
    expected = {"run": run_id, "error": REDACTED_MESSAGE}
    assert runs.load_run(workspace, run_id) == expected
    runs.redact_stored_runs(workspace)
    assert [file.read_json() for file in files] == [expected] * 2
