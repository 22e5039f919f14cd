"""URI parsing, and the options passed to each store's clients. Every client is a mock or uses a loopback server."""

import errno
import os
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_sine_wave, write_wav

import medspark
from medspark.core import object_stores
from medspark.core.location import Location
from medspark.inputs.sources.source import open_source

ROOTS = [
    "s3://bucket",
    "gs://bucket",
    "abfs://box@acct.dfs.core.windows.net",
    "abfs://box",
    "hdfs://nn:8020",
    "hdfs://",
]
NAMES = st.lists(st.text("ab %#?@:é=", min_size=1, max_size=5), min_size=1, max_size=3)


@given(st.sampled_from(ROOTS), NAMES)
def test_location_round_trips_uri_and_parent(root, names):
    uri = "/".join([root, *names])
    location = Location.parse(uri)
    assert (location.uri, location.name) == (uri, names[-1])
    assert location.parent / names[-1] == location == Location.parse("/".join(names), base=Location.parse(f"{root}/"))
    assert location.url.isascii()


@pytest.mark.parametrize(
    ("uri", "path", "url"),
    [
        ("gs://bucket/a b/", "bucket/a b", "gs://bucket/a%20b"),
        ("abfss://box@acct.blob.core.windows.net/a", "box/a", "abfs://box@acct.dfs.core.windows.net/a"),
        ("hdfs://nn:8020/a/b", "/a/b", "hdfs://nn:8020/a/b"),
        ("file:/a/b%20c", "/a/b%20c", "file:///a/b%2520c"),
    ],
)
def test_location_provides_pyarrow_path_and_deltalake_url(uri, path, url):
    assert (Location.parse(uri).path, Location.parse(uri).url) == (path, url)


@pytest.mark.parametrize("uri", ["s3://key:secret@bucket/a", "abfs://box:secret@acct/a", "hdfs://secret@nn/a"])
def test_location_rejects_uri_credentials_without_echoing_them(uri):
    with pytest.raises(medspark.UserError, match="must not hold credentials") as error_info:
        Location.parse(uri)
    assert "secret" not in str(error_info.value)


@pytest.fixture
def clients(monkeypatch):
    """Replace every storage client with a mock."""
    mocks = mock.MagicMock()
    for name in ("S3", "Gcs", "Azure", "Hadoop"):
        monkeypatch.setattr(f"pyarrow.fs.{name}FileSystem", getattr(mocks, name))
    monkeypatch.setattr("botocore.session.Session", lambda: mocks.session)
    monkeypatch.setattr(os, "environ", {})
    yield mocks
    object_stores.open_store.cache_clear()
    object_stores._s3_bucket.cache_clear()


def test_s3_region_is_read_per_bucket_from_success_or_error_response(clients):
    from botocore.exceptions import ClientError

    def make_response(region):
        return {"ResponseMetadata": {"HTTPHeaders": {"x-amz-bucket-region": region}}}

    os.environ["AWS_REGION"] = "us-east-1"
    clients.session.get_scoped_config.return_value = {}
    responses = [make_response("us-west-2"), ClientError(make_response("eu-north-1"), "HeadBucket"), make_response("")]
    clients.session.create_client().head_bucket.side_effect = responses
    for bucket, region in {"videos": "us-west-2", "work": "eu-north-1", "other": "us-east-1"}.items():
        assert Location.parse(f"s3://{bucket}/a").store.delta_options == {"aws_region": region}
        clients.S3.assert_called_with(region=region, endpoint_override=None)


def test_azure_key_applies_only_to_matching_account(clients):
    os.environ |= {"AZURE_STORAGE_ACCOUNT_NAME": "mine", "AZURE_STORAGE_ACCOUNT_KEY": "dummy"}
    for authority in ("box", "box@mine.dfs.core.windows.net", "box@theirs.dfs.core.windows.net"):
        assert Location.parse(f"abfs://{authority}/a").filesystem
    assert clients.Azure.call_args_list == [*[mock.call("mine", account_key="dummy")] * 2, mock.call("theirs")]


def test_hdfs_uses_cluster_defaults(clients):
    for uri in ("hdfs://nn:9000/a", "hdfs://service/a", "hdfs:///a"):
        assert Location.parse(uri).filesystem
    endpoints = [("hdfs://nn", 9000), ("hdfs://service", 0), ("default", 0)]
    assert clients.Hadoop.call_args_list == [mock.call(*endpoint, replication=0) for endpoint in endpoints]


def test_driver_does_not_list_store_without_pagination(clients):
    import pyarrow.fs

    def get_file_info(path):
        file_types = pyarrow.fs.FileType
        return pyarrow.fs.FileInfo(path, file_types.Directory if path == "bucket/videos" else file_types.NotFound)

    clients.Gcs().get_file_info.side_effect = get_file_info
    assert open_source("gs://bucket/videos").plan_partitions
    assert all(isinstance(call.args[0], str) for call in clients.Gcs().get_file_info.call_args_list)


def test_index_fails_before_planning_when_hard_links_are_unsupported(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.EPERM, "Operation not permitted")))
    monkeypatch.setattr("medspark.indexing.index.plan_index", mock.Mock(side_effect=AssertionError))
    with pytest.raises(medspark.UserError, match=r"without hard links .* specify the workspace by its s3://"):
        medspark.index(write_wav(tmp_path / "a.wav", make_sine_wave()), tmp_path / "ws")
    assert not list((tmp_path / "ws").rglob(".*"))
