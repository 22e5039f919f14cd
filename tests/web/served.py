"""Run the real server as a subprocess, and call its routes."""

import json
import subprocess
from contextlib import contextmanager
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

from support import BIN, ENV

MARKUP = '<img src=x onerror="document.title=1"> & {{ 7 * 7 }}'


class Server:
    def __init__(self, process):
        self.process = process
        self.base_url = json.loads(process.stdout.readline())["address"]

    def fetch_url(self, url, method="GET", body=None, headers=None):
        """Return the HTTP status code and the response body."""
        try:
            with build_opener(ProxyHandler({})).open(Request(url, body, headers or {}, method=method)) as response:
                return response.status, response.read()
        except HTTPError as error:
            return error.code, error.read()

    def call_api(self, method, path, body=None, *, expected_status=200, **parameters):
        """Return the response body, parsed if it is JSON. A `body` that is not bytes is sent as JSON."""
        content = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        url = f"{self.base_url}api/{path}?{urlencode(parameters)}"
        status_code, response_body = self.fetch_url(url, method, content, {"Content-Type": "application/json"})
        assert status_code == expected_status, response_body
        return response_body if "." in path and status_code == 200 else json.loads(response_body)

    def get_error(self, *arguments, **parameters):
        return self.call_api(*arguments, expected_status=400, **parameters)["error"]

    def open_moment_search(self, video, start_s=0, end_s=4):
        """Open a search by that span of `video`, and return the API path of its review."""
        span = {"id": video.as_uri(), "start_s": start_s, "end_s": end_s}
        return "reviews/" + self.call_api("POST", "moments", span)["key"]

    def get_hits(self, review, **list_options):
        return self.call_api("GET", f"{review}/hits", **list_options)["hits"]

    def save_verdict(self, review, hit, verdict):
        self.call_api("PUT", f"{review}/verdict", {"span": hit, "verdict": verdict})

    def get_verdicts(self, review):
        return [(hit["id"], hit["verdict"]) for hit in self.call_api("GET", review)["verdicts"]]


@contextmanager
def run_server(workspace, *flags):
    command = [BIN / "medspark", "serve", "-w", workspace, "--json", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=ENV) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()
