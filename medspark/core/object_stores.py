"""Clients for the stores that a URI can name: pyarrow accesses the files, and deltalake the transaction logs.

Both read credentials from the environment. Settings that they would resolve differently are resolved here, once.
"""

import json
import os
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, NamedTuple

import pyarrow.fs

from medspark.core.credentials import redact_credentials, redact_errors

_EPOCH = datetime.fromtimestamp(0, UTC)
_HDFS_DEFAULT = 0  # As a port or a replication factor, it selects the value in the cluster's configuration.
_GCS_RETRY_TIMEOUT = timedelta(seconds=20)  # The client's default is 15 minutes for each request.


class ObjectStore(NamedTuple):
    filesystem: pyarrow.fs.FileSystem
    delta_options: dict[str, str]


@cache
@redact_errors()
def open_store(scheme: str, authority: str) -> ObjectStore:
    """Return the cached store for a URI. `authority` is its bucket, its `container@account` or its name node."""
    return {"s3": _open_s3_store, "gs": _open_gcs_store, "abfs": _open_azure_store, "hdfs": _open_hdfs_store}[scheme](
        authority
    )


def _open_s3_store(bucket: str) -> ObjectStore:
    _, region, endpoint = _s3_bucket(bucket)
    options = {"aws_region": region}
    if endpoint:
        # With an endpoint, deltalake reads the AWS profile only if AWS_FORCE_CREDENTIAL_LOAD is set.
        options |= {"aws_endpoint": endpoint, "allow_http": "true", "AWS_FORCE_CREDENTIAL_LOAD": "true"}
    return ObjectStore(
        filesystem=pyarrow.fs.S3FileSystem(region=region, endpoint_override=endpoint), delta_options=options
    )


@cache
@redact_errors()
def _s3_bucket(bucket: str) -> tuple[Any, str, str | None]:
    """Return a client for the bucket, its region, and its endpoint if that is not Amazon's."""
    import botocore.session
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    environ, session = os.environ, botocore.session.Session()
    try:
        profile = session.get_scoped_config()
        endpoint = environ.get("AWS_ENDPOINT_URL_S3") or environ.get("AWS_ENDPOINT_URL") or profile.get("endpoint_url")
        region = environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
        # Without credentials pyarrow reads public buckets, and so must this client.
        signature = "s3v4" if session.get_credentials() else botocore.UNSIGNED
        config = Config(signature_version=signature, ignore_configured_endpoint_urls=True, retries={"mode": "standard"})
        client = session.create_client("s3", region, endpoint_url=endpoint, config=config)
        response = client.head_bucket(Bucket=bucket)
    except ClientError as client_error:  # It includes the region, and access may be limited to one prefix.
        response = client_error.response
    except (BotoCoreError, ValueError) as error:
        raise OSError(f"s3://{bucket} cannot be reached: {error}") from None
    return client, response["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region") or region, endpoint


def iter_s3_listing(directory: str, *, recursive: bool) -> Iterator[pyarrow.fs.FileInfo]:
    """Yield the entries of `directory` (`bucket/prefix`) page by page. pyarrow would load every page at once."""
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, _, prefix = f"{directory}/".partition("/")
    paginator = _s3_bucket(bucket)[0].get_paginator("list_objects_v2")
    try:
        for page in paginator.paginate(Bucket=bucket, Prefix=prefix, **({} if recursive else {"Delimiter": "/"})):
            for common_prefix in page.get("CommonPrefixes", ()):
                yield pyarrow.fs.FileInfo(f"{bucket}/{common_prefix['Prefix'][:-1]}", pyarrow.fs.FileType.Directory)
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):  # Such a key is a directory marker.
                    modified_ns = (item["LastModified"] - _EPOCH) // timedelta(milliseconds=1) * 1_000_000
                    path = f"{bucket}/{item['Key']}"
                    yield pyarrow.fs.FileInfo(path, pyarrow.fs.FileType.File, mtime_ns=modified_ns, size=item["Size"])
    except (BotoCoreError, ClientError) as error:
        raise OSError(redact_credentials(str(error))) from None


def _open_gcs_store(bucket: str) -> ObjectStore:
    # Google's Python and Go clients read the first variable, and its C++ client, which pyarrow uses, the second.
    endpoint = os.environ.get("STORAGE_EMULATOR_HOST") or os.environ.get("CLOUD_STORAGE_EMULATOR_ENDPOINT")
    if not endpoint:
        return ObjectStore(filesystem=pyarrow.fs.GcsFileSystem(retry_time_limit=_GCS_RETRY_TIMEOUT), delta_options={})
    scheme, _, address = endpoint.rstrip("/").rpartition("://")
    scheme = scheme or "http"
    filesystem = pyarrow.fs.GcsFileSystem(
        anonymous=True, scheme=scheme, endpoint_override=address, retry_time_limit=_GCS_RETRY_TIMEOUT
    )
    # With `disable_oauth`, deltalake requests no token, so neither client sends real credentials to an emulator.
    account = dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
    account_key = json.dumps({**account, "gcs_base_url": f"{scheme}://{address}", "disable_oauth": True})
    return ObjectStore(
        filesystem=filesystem, delta_options={"google_service_account_key": account_key, "allow_http": "true"}
    )


def _open_azure_store(authority: str) -> ObjectStore:
    environ, host = os.environ, authority.partition("@")[2]
    account = host.partition(".")[0] or environ.get("AZURE_STORAGE_ACCOUNT_NAME")
    if not account:
        raise OSError("abfs:// needs an account: write abfs://CONTAINER@ACCOUNT.dfs.core.windows.net/PATH.")
    # A key or token for one account would fail on another, which the machine's identity may be able to access.
    is_configured_account = environ.get("AZURE_STORAGE_ACCOUNT_NAME", account) == account
    key, token = (
        is_configured_account and environ.get(f"AZURE_STORAGE_{name}") for name in ("ACCOUNT_KEY", "SAS_TOKEN")
    )
    secrets = {"account_key": key} if key else {"sas_token": f"?{token.lstrip('?')}"} if token else {}
    options = {f"azure_storage_{name}": value for name, value in {"account_name": account, **secrets}.items()}
    endpoint_options = {}
    if endpoint := environ.get("AZURE_STORAGE_ENDPOINT"):  # An emulator's endpoint, ending in the account name.
        scheme, _, address = endpoint.rstrip("/").removesuffix(f"/{account}").partition("://")
        endpoint_options = {f"{api}_storage_authority": address for api in ("blob", "dfs")}
        endpoint_options |= {f"{api}_storage_scheme": scheme for api in ("blob", "dfs")}
        options |= {"azure_storage_endpoint": f"{scheme}://{address}/{account}", "allow_http": "true"}
    filesystem = pyarrow.fs.AzureFileSystem(account, **secrets, **endpoint_options)
    if "sas_token" in secrets:  # It is part of every URL, and so of every error. Other credentials are sent in headers.
        from medspark.core.redacting_filesystem import wrap_filesystem

        filesystem = wrap_filesystem(filesystem)
    return ObjectStore(filesystem=filesystem, delta_options=options)


def _open_hdfs_store(name_node: str) -> ObjectStore:
    host, _, port = name_node.partition(":")
    filesystem = pyarrow.fs.HadoopFileSystem(
        f"hdfs://{host}" if host else "default", int(port or _HDFS_DEFAULT), replication=_HDFS_DEFAULT
    )
    return ObjectStore(filesystem=filesystem, delta_options={})
