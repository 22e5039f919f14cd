"""Verdicts through the real `index` and `train`. `test_verdicts.py` has the remaining cases, without a JVM."""

import json
import os
import shutil

from integration.format_2.make import call_api, create_client

import medspark


def test_train_fits_shown_verdicts_after_move_prune_overwrite_and_touch(spark, corpus, tmp_path):
    source, workspace = tmp_path / "old", tmp_path / "ws"
    sirens = sorted(corpus[0].glob("siren-*"))[:6]
    other_files = sorted(set(corpus[0].iterdir()) - set(corpus[0].glob("siren-*")))[:6]
    source.mkdir()
    for file in (*sirens, *other_files[:5]):
        shutil.copy(file, source)
    medspark.index(source, workspace)
    client = create_client(workspace)
    spans = [{"id": (source / file.name).as_uri(), "start_s": 0, "end_s": 3} for file in sirens]
    key = call_api(client, "POST", "moments", json=spans[0])["key"]
    for span in spans:
        call_api(client, "PUT", f"reviews/{key}/verdict", json={"span": span, "verdict": "yes"})

    moved_source = source.rename(tmp_path / "new")
    medspark.index(moved_source, workspace, moved_from=source)
    assert len(call_api(client, "GET", f"reviews/{key}")["verdicts"]) == 6
    (moved_source / sirens[0].name).unlink()
    shutil.copyfile(other_files[5], moved_source / sirens[1].name)
    os.utime(moved_source / sirens[2].name, (1, 1))
    medspark.index(moved_source, workspace, prune=True)

    expected = [(moved_source / file.name).as_uri() for file in sirens[2:]]
    assert [row["id"] for row in call_api(client, "GET", f"reviews/{key}")["verdicts"]] == expected
    assert call_api(client, "GET", f"reviews/{key}/hits")["hits"]
    result = medspark.train(workspace, labels=workspace / "reviews" / f"{key}.csv", add=True, detectors=["linear"])
    labelled = json.loads((workspace / "models" / f"{result['model']}.labelled.json").read_text())
    assert labelled["positives"] == [4]
    assert sorted(labelled["stretches"][result["events"][0]]) == expected
