"""A token that an earlier release stored is not printed, and the upgrade steps remove it."""

import pyarrow as pa
import pyarrow.parquet as pq
from support import make_sine_wave, write_wav
from test_credentials import LEAKED_MESSAGE, REDACTED_MESSAGE

import medspark
from medspark.workspace.workspace import Workspace


def test_stored_token_is_redacted_on_read_and_removed_by_compact(spark, tmp_path):
    source, root = write_wav(tmp_path / "in" / "a.wav", make_sine_wave(4)).parent, tmp_path / "ws"
    run_id = medspark.index(source, root)["run"]
    record = Workspace.open(root).get_directory("runs") / f"{run_id}.json"
    record.write_json({**record.read_json(), "failures": [{"uri": "a", "reason": LEAKED_MESSAGE}]})
    table = Workspace.open(root).index
    (row,) = table.to_dataset().to_table().to_pylist()
    failed_row = {**row, "status": "failed", "reason": LEAKED_MESSAGE, "may_pass": True}
    snapshot = table.load_snapshot()
    table.commit_files(snapshot, table.write([pa.Table.from_pylist([failed_row], table.schema)]), snapshot.files)
    assert medspark.videos(root)["reason"].to_pylist() == [REDACTED_MESSAGE]

    medspark.index(source, root, retry_failed=True)
    medspark.compact(root, keep_hours=0)
    assert [pq.read_table(file)["reason"].to_pylist() for file in root.glob("index/*.parquet")] == [[None]]
    assert not [file for file in root.rglob("*.json") if "dummySasSignature" in file.read_text()]
