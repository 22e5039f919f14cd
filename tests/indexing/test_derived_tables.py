"""The conformance suite of `DerivedTable`: each registered type, and one defined here, stays in sync with the index."""

import shutil
from datetime import UTC, datetime
from functools import partial

import pyarrow as pa
import pytest

import medspark
from medspark.core.location import Location
from medspark.engine.derived_table import KEY_COLUMNS, DerivedTable
from medspark.indexing.derived_tables import DERIVED_TABLES
from medspark.workspace.table import Table
from medspark.workspace.workspace import Workspace

STAGES = ["indexed", "moved and pruned", "repaired", "deleted and compacted"]


def create_durations_table_type():
    """Return a minimal table type. It is a local class, so that Spark pickles it by value."""

    class DurationsTable(DerivedTable):
        name = "durations"
        progress_title = "Copying durations"
        count_key = "durations"

        @property
        def tables(self):
            return self.list_tables(self.workspace)

        def compute_rows(self, file, mask, started):
            rows = self.workspace.index.read_columns(file, [*KEY_COLUMNS, "duration_s"]).filter(mask)
            yield rows.append_column("version", pa.repeat(self.version, len(rows)))

        @classmethod
        def list_tables(cls, workspace):
            columns = {**dict.fromkeys(KEY_COLUMNS, pa.string()), "duration_s": pa.float64(), "version": pa.int64()}
            return [Table(workspace.root / cls.name / "all", pa.schema(columns), rebuilt_by="index")]

        @classmethod
        def update_after_index(cls, run, upstream):
            return cls(workspace=run.workspace).update_rows(run.cluster, None, task_videos=100, wave_tasks=1)

    return DurationsTable


def read_rows(table):
    """Return the table's rows in order of id, without the columns that identify a run."""
    names = [name for name in table.schema.names if name not in ("run", "scored_at")]
    return table.to_dataset().to_table(names).sort_by("id")


def read_state(workspace_path):
    """Return the keys of the index, and the rows of each type's tables by the type's name."""
    workspace = Workspace.open(workspace_path)
    rows = {
        table_type.name: [read_rows(table) for table in table_type.list_tables(workspace)]
        for table_type in DERIVED_TABLES
    }
    return {"index": read_rows(workspace.index).select(KEY_COLUMNS), **rows}


def clear_first_page_bytes(table):
    """Overwrite bytes in the first data page of one file. The file keeps its size and its footer."""
    with open((table.location / table.load_snapshot().files[0].name).path, "r+b") as file:
        file.seek(40)
        file.write(bytes(16))


@pytest.fixture(scope="module")
def history(spark, corpus, data, tmp_path_factory):
    """Take one workspace through `STAGES`. Return the state after each, and the results of some commands."""
    root, states, results = tmp_path_factory.mktemp("derived"), {}, {}
    source, workspace, durations_table = root / "videos", root / "ws", create_durations_table_type()
    source.mkdir()
    labels = [line.split(",")[:2] for line in corpus[1].read_text().splitlines()]
    labels = [row for event in ("siren", "") for row in [row for row in labels if row[1] == event][:5]]
    paths = [shutil.copy2(corpus[0] / name, source / name) for name, _ in labels]
    (root / "labels.csv").write_text("\n".join(map(",".join, [("path", "event"), *labels])))
    index = partial(medspark.index, source, workspace)
    DERIVED_TABLES.append(durations_table)
    try:
        results["index"] = index(encoder=data / "yamnet/yamnet.tflite")
        medspark.train(workspace, labels=root / "labels.csv", detectors=["linear"], settings={"corpus.folds": 2})
        medspark.score(workspace)
        results["status"], states["indexed"] = medspark.status(workspace), read_state(workspace)

        paths[0].unlink()
        index(prune=True)
        index = partial(medspark.index, source.rename(root / "moved"), workspace)
        results["move"], states["moved and pruned"] = index(moved_from=source), read_state(workspace)

        for table_type in DERIVED_TABLES:
            clear_first_page_bytes(table_type.list_tables(Workspace.open(workspace))[0])
        with pytest.raises(medspark.MedsparkError) as results["search"]:
            medspark.search(workspace, event="siren")
        results["repair"], results["score"] = index(), medspark.score(workspace)
        states["repaired"] = read_state(workspace)

        durations_table.version = 2
        results["new version"], results["same version"] = index(), index()
        medspark.delete_videos(states["repaired"]["index"]["id"][0].as_py(), workspace)
        medspark.compact(workspace, keep_hours=0)
        states["deleted and compacted"] = read_state(workspace)
        yield Workspace.open(workspace), states, results
    finally:
        DERIVED_TABLES.remove(durations_table)


@pytest.fixture(params=[*(table_type.name for table_type in DERIVED_TABLES), "durations"])
def table_type(request, history):
    (registered_type,) = (table_type for table_type in DERIVED_TABLES if table_type.name == request.param)
    return registered_type


@pytest.mark.parametrize(("stage", "video_count"), list(zip(STAGES, [10, 9, 9, 8], strict=True)))
def test_table_has_one_row_per_indexed_video(history, table_type, stage, video_count):
    state = history[1][stage]
    assert len(state["index"]) == video_count
    assert state[table_type.name]
    for rows in state[table_type.name]:
        assert rows.select(KEY_COLUMNS) == state["index"]


def test_repair_restores_rows(history, table_type):
    _, states, _ = history
    for before, after in zip(
        states["moved and pruned"][table_type.name], states["repaired"][table_type.name], strict=True
    ):
        assert after == before


def test_compact_leaves_only_live_files(history, table_type):
    workspace = history[0]
    for table in table_type.list_tables(workspace):
        assert table.location.parent in table_type.list_directories(workspace)
        assert [file.name for file in table.list_directory_files()] == [
            file.name for file in table.load_snapshot().files
        ]
    assert (
        table_type.find_damaged_tables(workspace),
        table_type.list_replaced_tables(workspace, datetime.now(UTC)),
    ) == ({}, [])


def test_move_computes_no_rows(history):
    assert [history[2]["move"][key] for key in ("moved", "embedded", "durations")] == [9, 0, 0]


def test_index_and_status_report_row_counts(history):
    row_counts = [history[2][command][key] for command in ("index", "status") for key in ("embedded", "durations")]
    assert row_counts == [10] * 4


def test_new_version_recomputes_rows_once(history):
    _, states, results = history
    assert (results["new version"]["durations"], results["same version"]["durations"]) == (9, 0)
    assert states["deleted and compacted"]["durations"][0]["version"].to_pylist() == [2] * 8


def test_search_and_score_name_corrupt_scores_file(history):
    workspace, _, results = history
    path, _, remedy = str(results["search"].value).partition(" is damaged")
    assert Location.parse(path).parent.parent == workspace.get_directory("scores")
    assert "medspark score" in remedy
    assert results["score"]["notes"][0].startswith(f"{path} is damaged")
