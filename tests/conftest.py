import logging
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# huggingface_hub raises OverflowError for a very long timeout.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 86_400))

SLOWEST_FILES = {
    f"test_{name}.py" for name in ("ranks", "standalone", "documented_commands", "azure", "submit", "page")
}
"""These run first, so that two pytest-xdist workers finish at about the same time."""


def pytest_collection_modifyitems(items):
    for item in items:
        if "spark" in item.fixturenames:
            item.add_marker(pytest.mark.spark)
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


@pytest.fixture(autouse=True)
def plain_logger():
    """Undo the logger configuration that the command line applies."""
    logger = logging.getLogger("medspark")
    logger.setLevel(logging.NOTSET)  # An earlier test or fixture may have set INFO, which `caplog` would then capture.
    yield
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def data():
    """The directory of real recordings."""
    directory = os.environ.get("MEDSPARK_TEST_DATA")
    if not directory:
        pytest.skip("needs real recordings: set MEDSPARK_TEST_DATA")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def spark():
    """One embedded Spark context for the test session. The commands reuse it because it is active."""
    from pyspark.sql import SparkSession

    from medspark.spark.session import open_spark_context

    with open_spark_context("tests") as context:
        SparkSession(context)  # As in a user's program. A session changes the exceptions that Spark raises.
        yield context


@pytest.fixture(scope="module")
def browser():
    """A Chromium instance. Playwright runs an event loop in this thread, so it is stopped after each module."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium on the PATH")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium, args=flags) as browser_instance:
        yield browser_instance


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The demo's video directory and labels file. Tests must not modify them."""
    from medspark.commands.synthetic_corpus import make_corpus

    return make_corpus(
        tmp_path_factory.mktemp("corpus"), videos_per_event=9, background_count=15, unlabelled_per_class=0
    )


@pytest.fixture(scope="session")
def indexed(spark, corpus, tmp_path_factory):
    """A workspace with the demo corpus indexed. Tests that modify it use `workspace`."""
    import medspark

    workspace = tmp_path_factory.mktemp("indexed") / "ws"
    medspark.index(corpus[0], workspace)
    return workspace


@pytest.fixture
def workspace(indexed, tmp_path):
    """A copy of the indexed demo corpus's workspace."""
    return shutil.copytree(indexed, tmp_path / "ws")
