"""Buffered reading of remote objects."""

import csv
import io
import os

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mock_stores import ROOT_URIS, serve_store

from medspark.core.location import Location


@pytest.mark.parametrize("scheme", ROOT_URIS)
def test_csv_read_makes_one_request_per_megabyte(scheme, monkeypatch):
    rows = [[f"videos/{index:0100}.mp4", "é"] for index in range(22_000)]
    with serve_store(scheme, monkeypatch) as server:
        server.put_object("a.csv", "".join(f"{path},{event}\n" for path, event in rows).encode())
        with io.TextIOWrapper(Location.parse(f"{ROOT_URIS[scheme]}/a.csv").open(), "utf-8-sig", newline="") as text:
            assert list(csv.reader(text)) == rows
        # One request for the metadata, and three for 2.5 MB.
        assert sum("a.csv" in line for line in server.list_requests()) == 1 + 3


@given(st.binary(max_size=60), st.integers(0, 20), st.lists(st.tuples(st.integers(-1, 70), st.integers(-1, 30))))
def test_reader_matches_bytesio(content, read_ahead_bytes, operations):
    from medspark.core.object_reader import ObjectReader

    reader, expected = ObjectReader(pa.BufferReader(content), read_ahead_bytes=read_ahead_bytes), io.BytesIO(content)
    for position, size in operations:
        if position >= 0:
            assert reader.seek(position - len(content), os.SEEK_END) == expected.seek(position)
        assert (reader.read(size), reader.tell()) == (expected.read(size), expected.tell())
