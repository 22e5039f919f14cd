from support import get_index_counts, make_sine_wave, read_index_by_file_name, write_wav

import medspark
from medspark.workspace.index_table import DECODER_SUFFIX
from medspark.workspace.workspace import Workspace


def test_only_redecode_replaces_rows_of_decoder_2(spark, tmp_path):
    source, workspace = tmp_path / "videos", tmp_path / "workspace"
    write_wav(source / "a.wav", make_sine_wave())
    medspark.index(source, workspace)
    table = Workspace.open(workspace).index
    snapshot = table.load_snapshot()
    (rows,) = table.read(snapshot.files[0])
    revision = rows["revision"][0].as_py()
    old_rows = rows.set_column(2, "revision", [[revision.removesuffix(DECODER_SUFFIX) + " decoder=2"]])
    table.commit_files(snapshot, table.write([old_rows]), snapshot.files)

    assert get_index_counts(medspark.index(source, workspace)) == (0, 1, 0)
    assert get_index_counts(medspark.index(source, workspace, redecode=True)) == (1, 0, 0)
    assert read_index_by_file_name(workspace)["a.wav"]["revision"] == revision
