import traceback
from functools import partial

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from medspark.core.errors import DamagedFileError, MedsparkError, NoSoundError, UserError
from medspark.core.location import Location
from medspark.core.option_names import format_option, use_flag_names
from medspark.ml.settings import TrainingSettings
from medspark.spark.cluster import Cluster
from medspark.spark.join import join_by_id
from medspark.spark.task_errors import JOB_FAILURES, find_task_error, wrap_task


def create_job_failure(error):
    def raise_error():
        raise error

    with pytest.raises(type(error)) as raised:
        wrap_task(raise_error)()
    return Exception("".join(traceback.format_exception(raised.value)) + "\n\tat org.apache.spark.Task")


@given(
    st.sampled_from([MedsparkError, UserError, NoSoundError, DamagedFileError, OSError]),
    st.text() | st.just("a\nmedspark-task-error: not JSON\nmedspark.core.errors.UserError: b"),
)
def test_task_error_keeps_type_and_message(error_type, message):
    error = find_task_error(create_job_failure(error_type(message)))
    assert (type(error), str(error)) == (error_type, message)


def test_unexpected_error_is_not_translated():
    assert find_task_error(create_job_failure(ValueError("a\nOSError: b"))) is None


def test_task_errors_reach_driver(spark, tmp_path):
    def raise_error(*_):
        raise NoSoundError(f"first line\n{format_option('min_score')}")

    cluster, schema = Cluster("test", Location.parse(tmp_path), TrainingSettings()), pa.schema({"id": pa.string()})
    for run_job in (
        partial(cluster.map_items, raise_error, [0]),
        partial(cluster.create_dataset([0], raise_error).reduce, max),
        partial(join_by_id, cluster, [(schema, [raise_error])], max),
    ):
        with use_flag_names(), pytest.raises(NoSoundError, match=r"^first line\n--min-score$"):
            run_job()
    with pytest.raises(JOB_FAILURES, match="ZeroDivisionError"):
        cluster.map_items(lambda value: 1 / value, [0])
