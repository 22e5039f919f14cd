"""Object stores on loopback, with the behaviours of the real services that emulators lack."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from multiprocessing import get_context
from multiprocessing.managers import BaseManager
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

_PAGE_SIZE = 5


class StoredObject(NamedTuple):
    content: bytes
    generation: int
    created: datetime


class MockStore(ThreadingHTTPServer):
    """One bucket or container. It runs in another process, since pyarrow holds the GIL during some requests."""

    def __init__(self, handler_class):
        super().__init__(("127.0.0.1", 0), handler_class)
        self.address = f"127.0.0.1:{self.server_port}"
        self.objects, self.uploads, self.requests = {}, {}, []
        self.generations, self.lock = count(1), threading.Lock()
        self.error_status, self.error_pattern = None, ""
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def get_address(self):
        return self.address

    def list_requests(self):
        return self.requests

    def list_objects(self):
        return sorted(self.objects)

    def clear_objects(self):
        self.objects.clear()

    def reject_requests(self, status, pattern=""):
        """Respond with `status` to each request whose line, such as `GET /bucket/a`, matches `pattern`."""
        self.error_status, self.error_pattern = status, pattern

    def put_object(self, name, content):
        self.objects[name] = StoredObject(content, next(self.generations), datetime.now(UTC))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(ConnectionError):  # Clients abandon downloads.
            super().handle()

    def dispatch_request(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self.requestline)
        with self.server.lock:
            error_status = re.search(self.server.error_pattern, self.requestline) and self.server.error_status
            status, content, headers = (
                self.make_error(error_status) if error_status else self.handle_request(unquote(url.path))
            )
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = dispatch_request  # noqa: N815

    def download_object(self, name):
        if name not in self.server.objects:
            return self.make_error(404)
        content, generation, created = self.server.objects[name]
        modified = format_datetime(created, usegmt=True)
        headers = {"ETag": f'"{generation}"', "Last-Modified": modified, "x-goog-generation": generation}
        headers |= {"x-ms-creation-time": modified, "x-ms-blob-type": "BlockBlob", "x-ms-server-encrypted": "true"}
        if not (byte_range := self.headers.get("Range") or self.headers.get("x-ms-range")):
            return 200, content, headers
        first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", byte_range).groups()
        start = int(first) if first else max(len(content) - int(last), 0)
        stop = min(int(last) + 1, len(content)) if first and last else len(content)
        if start >= len(content):
            return self.make_error(416)
        return 206, content[start:stop], {**headers, "Content-Range": f"bytes {start}-{stop - 1}/{len(content)}"}


class BlobHandler(_Handler):
    """Downloads from S3 or Azure. An error response repeats the request's credentials, as the services' can."""

    def handle_request(self, path):
        name = path.partition("/bucket/")[2]
        return self.download_object(name) if name else (200, b"", {})

    def make_error(self, status):
        message = escape(f"Refused {self.path} for {self.headers.get('x-amz-security-token')}")
        return status, f"<Error><Code>Refused</Code><Message>{message}</Message></Error>".encode(), {}


class GcsHandler(_Handler):
    """The JSON API, which pyarrow uses, and the XML API, which deltalake uses. Uploads create no marker objects."""

    def handle_request(self, path):
        if path.startswith("/upload/"):
            return self.upload_object()
        if match := re.fullmatch(r"(?:/download)?/storage/v1/b/bucket(/o)?(?:/(.*))?", path):
            return self.handle_json_request(match[2]) if match[1] else self.make_json({"name": "bucket"})
        if match := re.fullmatch(r"/bucket/?(.*)", path):
            return self.handle_xml_request(match[1])
        return self.make_error(404)

    def make_json(self, document, status=200):
        return status, json.dumps(document).encode(), {"Content-Type": "application/json"}

    def make_error(self, status):
        return self.make_json({"error": {"code": status, "message": self.responses[status][0]}}, status)

    def describe_object(self, name):
        content, generation, created = self.server.objects[name]
        times = dict.fromkeys(("timeCreated", "updated"), f"{created:%Y-%m-%dT%H:%M:%S.%f}"[:-3] + "Z")
        return {"bucket": "bucket", "name": name, "size": str(len(content)), "generation": str(generation), **times}

    def list_page(self, start_after):
        """Return the object names and the common prefixes that sort after `start_after`, and the next page's token."""
        prefix, entries = self.query.get("prefix", ""), {}
        for name in self.server.objects:
            if name.startswith(prefix):
                child, separator, _ = name.removeprefix(prefix).partition("/")
                is_prefix = bool(separator and "delimiter" in self.query)
                entries[f"{prefix}{child}/" if is_prefix else name] = is_prefix
        remaining = sorted(name for name in entries if name > start_after)
        page = remaining[:_PAGE_SIZE]
        token = page[-1] if len(remaining) > _PAGE_SIZE else None
        return [name for name in page if not entries[name]], [name for name in page if entries[name]], token

    def handle_json_request(self, name):
        if not name:
            names, prefixes, token = self.list_page(self.query.get("pageToken", ""))
            if self.query.get("includeTrailingDelimiter") == "true":
                names += [prefix for prefix in prefixes if prefix in self.server.objects]
            page = {"items": list(map(self.describe_object, names)), "prefixes": prefixes}
            return self.make_json(page | ({"nextPageToken": token} if token else {}))
        name, _, target = name.partition("/rewriteTo/b/bucket/o/")
        if name not in self.server.objects:
            return self.make_error(404)
        if target:
            self.server.put_object(target, self.server.objects[name].content)
            return self.make_json({"done": True, "resource": self.describe_object(target)})
        if self.command == "DELETE":
            del self.server.objects[name]
            return 204, b"", {}
        is_download = self.query.get("alt") == "media"
        return self.download_object(name) if is_download else self.make_json(self.describe_object(name))

    def upload_object(self):
        """Handle a resumable upload. The object is created by the chunk that declares its total size."""
        if self.command == "POST":
            upload_id = str(next(self.server.generations))
            self.server.uploads[upload_id] = (self.query.get("name") or json.loads(self.body)["name"], bytearray())
            return 200, b"", {"Location": f"http://{self.server.address}/upload/session?upload_id={upload_id}"}
        name, content = self.server.uploads[self.query["upload_id"]]
        content += self.body
        if self.headers["Content-Range"].endswith("/*"):
            return 308, b"", {"Range": f"bytes=0-{len(content) - 1}"} if content else {}
        self.server.put_object(name, bytes(content))
        return self.make_json(self.describe_object(name))

    def handle_xml_request(self, name):
        if not name:
            return self.list_xml()
        if self.command == "DELETE":
            return (204, b"", {}) if self.server.objects.pop(name, None) else self.make_error(404)
        if self.command != "PUT":
            return self.download_object(name)
        if self.headers.get("x-goog-if-generation-match") == "0" and name in self.server.objects:
            return self.make_error(412)
        self.server.put_object(name, self.body)
        generation = self.server.objects[name].generation
        return 200, b"", {"ETag": f'"{generation}"', "x-goog-generation": generation}

    def list_xml(self):
        names, prefixes, token = self.list_page(self.query.get("continuation-token", self.query.get("start-after", "")))
        elements = [
            f"<Contents><Key>{escape(item['name'])}</Key><Size>{item['size']}</Size>"
            f"<LastModified>{item['updated']}</LastModified></Contents>"
            for item in map(self.describe_object, names)
        ]
        elements += [f"<CommonPrefixes><Prefix>{escape(prefix)}</Prefix></CommonPrefixes>" for prefix in prefixes]
        elements += [f"<NextContinuationToken>{escape(token)}</NextContinuationToken>"] if token else []
        return 200, f"<ListBucketResult>{''.join(elements)}</ListBucketResult>".encode(), {}


SAS_SIGNATURE = "dummySasSignature%2B4f9%2Fa1%3D"
SESSION_TOKEN = "dummySessionToken/77+c0=="
ROOT_URIS = {"s3": "s3://bucket", "gs": "gs://bucket", "abfs": "abfs://bucket"}


def make_environment(scheme, address):
    """Point the store's clients, and any lookup of instance credentials, at `address`."""
    return {
        "s3": {
            **dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), f"http://{address}"),
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "dummy-key-7c1f",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret-93ab",
            "AWS_SESSION_TOKEN": SESSION_TOKEN,
            "AWS_EC2_METADATA_DISABLED": "true",
        },
        "gs": {
            "STORAGE_EMULATOR_HOST": f"http://{address}",
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address),
        },
        "abfs": {
            "AZURE_STORAGE_ACCOUNT_NAME": "dummyaccount",
            "AZURE_STORAGE_ACCOUNT_KEY": "",
            "AZURE_STORAGE_SAS_TOKEN": f"sv=2024-11-04&sp=rwl&sig={SAS_SIGNATURE}",
            "AZURE_STORAGE_ENDPOINT": f"http://{address}/dummyaccount",
        },
    }[scheme]


class _StoreManager(BaseManager):
    pass


_StoreManager.register("MockStore", MockStore)


@contextmanager
def serve_store(scheme, monkeypatch, spark=None):
    """Yield a running mock for `scheme`, with this process, and the workers of `spark`, configured to use it."""
    from medspark.core import object_stores

    with _StoreManager(ctx=get_context("forkserver")) as manager:
        server = manager.MockStore(GcsHandler if scheme == "gs" else BlobHandler)
        for name, value in make_environment(scheme, server.get_address()).items():
            monkeypatch.setenv(name, value)
            if spark:
                monkeypatch.setitem(spark.environment, name, value)  # Spark starts new workers for a new environment.
        try:
            yield server
        finally:
            object_stores.open_store.cache_clear()
            object_stores._s3_bucket.cache_clear()
