"""Round trips of a review's CSV file."""

from datetime import UTC

from hypothesis import given
from hypothesis import strategies as st

from medspark.core.location import Location
from medspark.inputs.labels.label import VideoReference
from medspark.workspace.review_file import ReviewFile, Verdict, read_review_file, write_review_file

TEXTS = st.sampled_from(["a", "=b", "'=b", 'c,"\n', "d;e;f", "-1", "é"])
VERDICTS = st.builds(
    Verdict,
    reference=st.builds(VideoReference, TEXTS, TEXTS, TEXTS, st.just("2.0~AAAA")),
    event=st.sampled_from(["dog", "=1+1", "a, b"]),
    start_s=st.sampled_from([None, 0.0, 0.1, 1e-05]),
    end_s=st.sampled_from([None, 1.0, 1234.5678]),
    answer=st.sampled_from(["yes", "no", ""]),
    recorded_at=st.datetimes(timezones=st.just(UTC)),
    user_cells=st.fixed_dictionaries({0: TEXTS, 1: TEXTS}),
)


@given(st.lists(VERDICTS, max_size=4))
def test_review_file_round_trips(tmp_path_factory, verdicts):
    location = Location.parse(tmp_path_factory.getbasetemp() / "round-trip.csv")
    review_file = ReviewFile(tuple(verdicts), ("Notes; mine", ""))
    write_review_file(location, review_file)
    assert read_review_file(location) == review_file
