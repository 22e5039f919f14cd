from datetime import date, timedelta

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from medspark.core.location import Location
from medspark.indexing.manifest_dates import is_older_manifest_version

DAYS = st.dates(date(2020, 1, 1), date(2035, 1, 1))
FORMATS = st.sampled_from(
    ["%b-%d-%Y", "%B_%d_%Y", "%B %d, %Y", "%d%b%Y", "%d %B %Y", "%Y-%b-%d", "%b%d%Y", "%Y%m%d", "%Y-%m-%d", "%d.%m.%Y"]
)


def compare_in_both_orders(first, second):
    first, second = (Location.parse(f"/lists/videos-{text}.csv") for text in (first, second))
    return is_older_manifest_version(first, second), is_older_manifest_version(second, first)


@given(DAYS, st.integers(1, 400), FORMATS, FORMATS)
@example(date(2027, 1, 31), 1, "%b-%d-%Y", "%b-%d-%Y")
def test_manifests_sort_by_date_in_any_format(day, day_count, first_format, second_format):
    later_day = day + timedelta(day_count)
    assert compare_in_both_orders(day.strftime(first_format), later_day.strftime(second_format)) == (True, False)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("01-31-2027", "02-01-2027", (True, False)),
        ("31-01-2027", "01-02-2027", (True, False)),
        ("01-02-2027", "01-03-2027", (True, False)),
        ("01-05-2027", "02-01-2027", (False, False)),
        ("Dec-2026", "Jan-2027", (True, False)),
    ],
)
def test_ambiguous_dates_are_ordered_only_if_every_order_agrees(first, second, expected):
    assert compare_in_both_orders(first, second) == expected
