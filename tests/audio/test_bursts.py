"""Packets that are timestamped in bursts decode to continuous audio."""

from bisect import bisect_right

import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_seeking import assert_seek_matches_full_decode
from test_timestamp_alignment import approx_time, decode_onsets, remux_file, write_video

BEEP_TIMES = [1, 7, 13, 22, 26, 29]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("bursts") / "source.mkv", 30, *BEEP_TIMES)


def write_bursts(source, path, boundaries_s, *, rate=0.06, stamp_at_end=False, lost_s=(0, 0)):
    """Copy `source`, with the audio timestamps between each two boundaries advancing at `rate` times real time."""

    def rewrite_timestamp(_, packet):
        time_s = float(packet.pts * packet.time_base)
        index = bisect_right(boundaries_s, time_s)
        if 0 < index < len(boundaries_s):
            anchor_s = boundaries_s[index if stamp_at_end else index - 1]
            packet.pts = packet.dts = round((anchor_s + (time_s - anchor_s) * rate) / packet.time_base)
        return not lost_s[0] < time_s < lost_s[1]

    return remux_file(source, path, rewrite_timestamp)


def assert_continuous(path, source):
    decoded, expected = decode_onsets(path), decode_onsets(source)
    assert (decoded.status, decoded.reason) == ("ok", None)
    assert (decoded.duration_s, decoded.result) == (approx_time(expected.duration_s), approx_time(expected.result))


@pytest.mark.parametrize("suffix", ["mkv", "mp4", "flv", "ts"])
@pytest.mark.parametrize("stamp_at_end", [False, True])
@pytest.mark.parametrize("period_s", [1, 3, 12])
def test_periodic_bursts_decode_continuously(source, tmp_path, suffix, stamp_at_end, period_s):
    boundaries_s = [*range(0, 30, period_s), 30.2]
    path = write_bursts(source, tmp_path / f"a.{suffix}", boundaries_s, stamp_at_end=stamp_at_end)
    assert_continuous(path, source)


@given(
    boundaries_s=st.lists(st.integers(0, 60), min_size=2, max_size=12, unique=True).map(
        lambda values: [value / 2 for value in sorted(values)]
    ),
    rate=st.sampled_from([0, 0.06, 0.5]),
    stamp_at_end=st.booleans(),
)
def test_irregular_bursts_decode_continuously(source, tmp_path, boundaries_s, rate, stamp_at_end):
    path = write_bursts(source, tmp_path / "a.mkv", boundaries_s, rate=rate, stamp_at_end=stamp_at_end)
    assert_continuous(path, source)


@pytest.mark.parametrize("stamp_at_end", [False, True])
def test_lost_bursts_become_gap(source, tmp_path, stamp_at_end):
    path = write_bursts(
        source, tmp_path / "a.mkv", [*range(0, 30, 3), 30.2], stamp_at_end=stamp_at_end, lost_s=(15, 21)
    )
    decoded = decode_onsets(path)
    assert (decoded.status, decoded.result) == ("partial", pytest.approx(decode_onsets(source).result, abs=0.25))
    assert float(decoded.reason.split()[0]) == pytest.approx(6, abs=0.25)


def test_overlap_with_clamped_timestamps_is_dropped(source, tmp_path):
    def clamp_timestamp(_, packet):
        packet.pts = packet.dts = packet.pts if packet.pts < 10_000 else max(packet.pts - 1000, 10_000)

    expected = [time_s - (time_s > 10) for time_s in decode_onsets(source).result]
    assert decode_onsets(remux_file(source, tmp_path / "a.mkv", clamp_timestamp)).result == approx_time(expected)


def test_seek_into_burst_decodes_from_start(source, tmp_path):
    assert_seek_matches_full_decode(
        write_bursts(source, tmp_path / "a.mkv", [18, 27], stamp_at_end=True), 21, expect_seek=False
    )
