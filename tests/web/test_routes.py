"""The routes of the real server."""

import csv
import io
import json
import shlex
import wave
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from served import MARKUP, run_server
from support import assert_succeeded, make_sine_wave, run_cli, write_wav

from medspark.inputs.labels.reading import read_labels


def test_server_binds_loopback_only_and_starts_no_jvm(server, sirens):
    assert server.get_hits(server.open_moment_search(sirens[0]))
    process = psutil.Process(server.process.pid)
    assert [socket.laddr.ip for socket in process.net_connections() if socket.status == "LISTEN"] == ["127.0.0.1"]
    assert "java" not in [child.name() for child in process.children(recursive=True)]


def test_routes_require_token(server):
    root, token, _ = server.base_url.rsplit("/", 2)
    for path in ("", "api/workspace", "static/main.js"):
        assert server.fetch_url(server.base_url + path)[0] == 200
        for prefix in ("", f"/{token[:-1]}", "/%C3%A9"):
            status, text = server.fetch_url(f"{root}{prefix}/{path}")
            assert (status, b"medspark serve" in text) == (403, True)
    assert server.fetch_url(server.base_url.rstrip("/")) == server.fetch_url(server.base_url)


def test_server_validates_host_and_origin(server):
    def get_status(**headers):
        return server.fetch_url(f"{server.base_url}api/training", "DELETE", headers=headers)[0]

    server_netloc = urlsplit(server.base_url).netloc
    assert get_status(Origin=f"http://{server_netloc}") == 200
    assert get_status(Host="localhost:9000", Origin="http://localhost:9000") == 200
    assert get_status(Host="other.invalid") == get_status(Host="localhost.other.invalid") == 403
    for origin in ("http://other.invalid", "null", "http://127.0.0.1:1"):
        assert get_status(Origin=origin) == 403


def test_upload_is_rejected_unread_when_over_limit(server):
    limit = server.call_api("GET", "workspace")["upload_limit_mb"]
    assert f"up to {limit} MB".encode() in server.fetch_url(server.base_url)[1]
    url = f"{server.base_url}api/clips?name=big.wav"
    assert server.fetch_url(url, "POST", b"", {"Content-Length": str(limit * 10**6 + 1)})[0] == 413


@pytest.mark.parametrize("content", [b"", b"Dear diary" * 99], ids=["empty", "text"])
def test_upload_is_rejected_and_deleted_when_not_audio(server, shared_workspace, content):
    before = set(shared_workspace.glob("reviews/clips/*"))
    error = server.get_error("POST", "clips", content, name="notes.mp4")
    assert error.startswith("notes.mp4 has no sound to search by")
    assert set(shared_workspace.glob("reviews/clips/*")) == before


def test_previews_reject_unindexed_files(server, extras, tmp_path):
    wav = server.call_api("GET", "sound.wav", id=(extras / "long.wav").as_uri(), start_s=48, end_s=52)
    with wave.open(io.BytesIO(wav)) as reader:
        std_before, std_after = np.frombuffer(reader.readframes(-1), "<i2").reshape(2, -1).std(axis=1)
    assert std_after > 5 * std_before  # The beep starts at 50 s.

    unindexed_file = write_wav(tmp_path / "other.wav", make_sine_wave())
    for video in (str(unindexed_file), unindexed_file.as_uri()):
        span = {"id": video, "start_s": 0, "end_s": 1}
        assert "not in the index" in server.get_error("GET", "sound.wav", **span)
        assert "not in the index" in server.get_error("GET", "spectrogram.png", **span)
        assert "not in the index" in server.get_error("POST", "moments", span)


def test_routes_report_invalid_requests(server, extras):
    def get_audio_error(name, start_s, end_s):
        return server.get_error("GET", "sound.wav", id=(extras / name).as_uri(), start_s=start_s, end_s=end_s)

    assert "gone.wav has gone" in get_audio_error("gone.wav", 0, 2)
    assert "ends at 100.0 s" in get_audio_error("long.wav", 200, 202)
    assert "At most 60 seconds" in get_audio_error("long.wav", 0, 99)
    assert "after the start" in get_audio_error("long.wav", 2, 1)
    assert "start_s" in get_audio_error("long.wav", "nan", 1)
    assert "no such search" in server.get_error("GET", "reviews/unknown")
    assert "--encoder yamnet" in server.get_error("POST", "searches", {"kind": "sound", "name": "Dog"})
    review = server.open_moment_search(extras / "long.wav", 10, 13)
    assert "Judge some hits first" in server.get_error("POST", f"{review}/training")
    assert "background" in server.get_error("PUT", f"{review}/name", {"name": "background"})


@pytest.mark.parametrize("name", [MARKUP, "=1+1", "../$(it's)", "--help"])
def test_event_name_is_escaped_in_commands_and_csv(server, shared_workspace, sirens, name):
    review = server.open_moment_search(sirens[1])
    server.save_verdict(review, {"id": sirens[1].as_uri(), "start_s": 0, "end_s": 4}, "yes")
    description = server.call_api("PUT", f"{review}/name", {"name": name})
    assert [label.event for label in read_labels(shared_workspace / f"{review}.csv")] == [description["name"]] == [name]
    assert name in shlex.split(server.call_api("GET", f"{review}/hits")["command"])
    for download in ("hits.csv", "verdicts.csv"):
        rows = csv.DictReader(io.StringIO(server.call_api("GET", f"{review}/{download}").decode("utf-8-sig")))
        assert {row["event"] for row in rows} == {f"'{name}" if name[0] in "=-" else name}


@pytest.mark.parametrize(
    ("kind", "list_options"), [("moment", {"unlabelled": True, "occurrences": True}), ("clip", {})]
)
def test_hits_match_output_of_displayed_command(server, sirens, kind, list_options):
    if kind == "moment":
        review = server.open_moment_search(sirens[2], 1.3, 4.6)
    else:
        review = "reviews/" + server.call_api("POST", "clips", sirens[2].read_bytes(), name="../my clip.mp4")["key"]
    before = server.get_hits(review, top=40)
    for hit in before[:12]:
        server.save_verdict(review, hit, "yes" if "siren-" in hit["id"] else "no")

    def get_ranking(hits):
        return [(hit["id"], hit["score"], hit["start_s"], hit["end_s"]) for hit in hits]

    assert get_ranking(server.get_hits(review, top=40)) != get_ranking(before)
    page_response = server.call_api("GET", f"{review}/hits", **list_options)
    assert "--labels" in page_response["command"]
    stdout = assert_succeeded(run_cli(*shlex.split(page_response["command"])[1:], "--json"))
    assert get_ranking(page_response["hits"]) == get_ranking(json.loads(stdout)) != []


def test_verdicts_survive_concurrent_servers_and_kill(server, shared_workspace, sirens):
    review = server.open_moment_search(sirens[3])
    hits = server.get_hits(review)
    with run_server(shared_workspace) as other_server, ThreadPoolExecutor(8) as executor:
        assert urlsplit(other_server.base_url).path != urlsplit(server.base_url).path
        servers = [server, other_server] * 10
        list(executor.map(lambda target, hit: target.save_verdict(review, hit, "yes"), servers, hits))
        other_server.save_verdict(review, hits[0], "no")
        other_server.process.kill()
    assert dict(server.get_verdicts(review)) == {hit["id"]: "yes" for hit in hits} | {hits[0]["id"]: "no"}
    assert len(read_labels(shared_workspace / f"{review}.csv")) == 20


def test_serve_reports_port_in_use_and_missing_workspace(server, shared_workspace, tmp_path):
    port_result = run_cli("serve", "-w", shared_workspace, "--port", urlsplit(server.base_url).port, timeout=60)
    assert (port_result.returncode, "cannot be used" in port_result.stderr) == (2, True)
    workspace_result = run_cli("serve", "-w", tmp_path / "none", timeout=60)
    assert (workspace_result.returncode, "medspark index" in workspace_result.stderr) == (2, True)
