"""Verdicts and stored labels stay bound to the reviewed audio when files, the index or the workspace change."""

import csv
import shlex
import shutil

import numpy as np
import pytest
from judged_workspace import ReviewHarness, get_features

import medspark
from medspark.config import load_settings
from medspark.inputs.labels.reading import read_labels
from medspark.retrieval.label_lookup import load_labelled_spans

DOGS = {f"day1/cam{index}.wav": index for index in range(4)}
RAIN = {f"day2/cam{index}.wav": 4 + index for index in range(4)}
BELLS = {"bells/a.wav": 8, "bells/b.wav": 9}


@pytest.fixture
def harness(tmp_path):
    return ReviewHarness(tmp_path, DOGS | RAIN | BELLS)


@pytest.fixture
def bell_labels(harness):
    return harness.write_labels("media/bells/a.wav,bell\n", "bells.csv")


@pytest.fixture
def dog_key(harness):
    key = harness.open_search("dog")
    for name in DOGS:
        harness.save_verdict(key, name, "yes")
    return key


@pytest.fixture(params=["page", "labels", "external review"])
def dog_labels(request, harness):
    """A file of each kind that labels the dogs. The current model was trained with it."""
    if request.param == "page":
        file = harness.get_file(request.getfixturevalue("dog_key"))
    elif request.param == "labels":
        file = harness.write_labels("".join(f"media/{name},dog\n" for name in DOGS))
    else:
        file = harness.directory / "review.csv"
        file.write_text("id,uri,event,verdict\n" + "".join(f"{uri},{uri},dog,y\n" for uri in map(harness.get_id, DOGS)))
    assert harness.train_positives(file) == {"dog": set(DOGS)}
    return file


def test_pruned_labels_skip_same_name_files_and_reactivate_with_their_audio(harness, dog_labels, bell_labels):
    harness.prune_videos(*DOGS)
    assert harness.train_positives(bell_labels) == {"bell": {"bells/a.wav"}, "dog": set()}
    harness.index_videos(DOGS)
    assert harness.train_positives(bell_labels)["dog"] == set(DOGS)


def test_overwritten_video_inherits_no_label(harness, dog_labels, bell_labels):
    harness.index_videos({"day1/cam0.wav": 10})
    harness.index_videos({"day1/cam1.wav": 11}, revision=harness.rows["day1/cam1.wav"]["revision"])
    assert harness.train_positives(bell_labels)["dog"] == {"day1/cam2.wav", "day1/cam3.wav"}


def test_labels_follow_swapped_directories(harness, dog_labels, bell_labels):
    harness.move_videos(dict(zip([*DOGS, *RAIN], [*RAIN, *DOGS], strict=True)))
    assert harness.train_positives(bell_labels)["dog"] == set(RAIN)


def test_labels_survive_new_decoder_then_new_mtime_then_rounding(harness, dog_labels, bell_labels):
    name = "day1/cam0.wav"
    harness.index_videos({name: 10}, revision=harness.rows[name]["revision"].replace("decoder=2", "decoder=3"))
    harness.index_videos({name: 10})
    summary = np.frombuffer(get_features(10)["summary"], np.float16)
    harness.index_videos({name: 10}, summary=np.nextafter(summary, np.float16(np.inf)).tobytes())
    assert harness.train_positives(bell_labels)["dog"] == set(DOGS)


def test_label_is_not_rebound_to_labelled_copy(harness, bell_labels):
    harness.index_videos({"copy.wav": 0})
    (harness.directory / "split.csv").write_text("path,event,split\nday1/cam0.wav,dog,test\ncopy.wav,dog,train\n")
    harness.train_model(harness.directory / "split.csv")
    harness.prune_videos("day1/cam0.wav")
    assert not any(example.is_test for example in harness.train_model(bell_labels).examples)


def test_unmatched_label_applies_once_its_file_is_indexed(harness, bell_labels):
    names = [*DOGS, *RAIN, *BELLS, "later.wav"]
    harness.train_model(harness.write_labels("".join(f"media/{name},dog\n" for name in names)))
    harness.index_videos({"elsewhere/later.wav": 10, "later.wav": 11})
    assert harness.train_positives(bell_labels)["dog"] == set(names) - {"bells/a.wav"}


def test_new_labels_raise_when_unmatched(harness, dog_key):
    harness.train_model(harness.get_file(dog_key))
    with pytest.raises(medspark.UserError, match=r"missing\.wav.*correct the rows"):
        harness.train_model(harness.write_labels("missing.wav,bell\n"))


def test_external_review_keeps_audio_binding_when_passed_again(harness):
    file = harness.directory / "review.csv"
    file.write_text("id,uri,event,verdict\n" + "".join(f"{uri},{uri},dog,y\n" for uri in map(harness.get_id, DOGS)))
    harness.train_model(file)
    harness.prune_videos(*DOGS)
    assert harness.train_positives(file) == {"dog": set()}


def test_timed_verdict_detects_reordered_audio(harness):
    segments = np.vstack([get_features(audio_id)["segments"].reshape(4, -1)[:2] for audio_id in (10, 20)])
    harness.index_videos({"long.wav": 10}, segments=segments.ravel())
    key = harness.open_search("dog")
    harness.save_verdict(key, "long.wav", "yes", (0, 1))
    harness.index_videos({"long.wav": 10}, segments=segments.ravel())
    assert harness.get_shown_verdicts(key) == [("long.wav", "yes")]
    harness.index_videos({"long.wav": 10}, segments=segments[::-1].ravel())  # The summary is order-invariant.
    assert harness.get_shown_verdicts(key) == []


def test_page_trains_and_undoes_after_partial_prune(harness, dog_key):
    harness.train_model(harness.get_file(dog_key))
    harness.prune_videos("day1/cam0.wav", "day1/cam1.wav")
    assert harness.train_positives(harness.get_file(dog_key)) == {"dog": {"day1/cam2.wav", "day1/cam3.wav"}}
    harness.save_verdict(dog_key, "day1/cam0.wav", None)
    harness.index_videos(DOGS)
    assert [name for name, _ in harness.get_shown_verdicts(dog_key)] == list(DOGS)[1:]


def test_page_and_training_follow_moved_videos(harness, dog_key):
    harness.train_model(harness.get_file(dog_key))
    new_names = {name: name.replace("day1/cam", "archive/video") for name in DOGS}
    harness.move_videos(new_names)
    assert dict(harness.get_shown_verdicts(dog_key)) == dict.fromkeys(new_names.values(), "yes")
    assert set(load_labelled_spans(harness.workspace, [harness.model], "dog").spans) == set(
        map(harness.get_id, new_names.values())
    )
    assert harness.train_positives(harness.get_file(dog_key)) == {"dog": set(new_names.values())}


@pytest.mark.parametrize("passes_review_file", [True, False])
def test_undo_applies_after_workspace_move(harness, dog_key, bell_labels, passes_review_file):
    harness.train_model(harness.get_file(dog_key))
    harness.move_workspace("moved")
    harness.save_verdict(dog_key, "day1/cam0.wav", None)
    positives = harness.train_positives(harness.get_file(dog_key) if passes_review_file else bell_labels)
    assert positives["dog"] == set(DOGS) - {"day1/cam0.wav"}


def test_moment_search_survives_move_and_prune_of_its_source(harness):
    key = harness.open_moment("day1/cam0.wav")
    harness.move_videos({"day1/cam0.wav": "moved.wav"})
    harness.store_moments()
    assert harness.call_api("GET", f"reviews/{key}/hits")["hits"][0]["id"] == harness.get_id("moved.wav")
    assert harness.open_moment("moved.wav") == key
    harness.save_verdict(key, "day1/cam1.wav", "yes")
    harness.prune_videos("moved.wav")
    harness.store_moments()
    assert harness.call_api("GET", f"reviews/{key}/hits")["hits"][0]["id"] == harness.get_id("day1/cam1.wav")
    harness.save_verdict(key, "day1/cam1.wav", None)
    assert "no longer available" in harness.call_api("GET", f"reviews/{key}/hits", expected_status=400)["error"]
    harness.index_videos({"day1/cam0.wav": 10})
    assert harness.open_moment("day1/cam0.wav") != key


def test_trained_search_rejects_rename(harness, dog_key):
    harness.call_api("PUT", f"reviews/{dog_key}/name", {"name": "hound"})
    harness.train_model(harness.get_file(dog_key))
    assert "rename-event hound dog" in harness.call_api("PUT", f"reviews/{dog_key}/name", {"name": "dog"}, 400)["error"]
    assert harness.train_positives(harness.get_file(dog_key)) == {"hound": set(DOGS)}


def test_verdicts_of_two_searches_are_listed_in_time_order(harness):
    keys = [harness.open_search(title) for title in ("dog", "bark")]
    harness.call_api("PUT", f"reviews/{keys[1]}/name", {"name": "Dog"})
    for index, name in enumerate(DOGS):
        harness.save_verdict(keys[1 - index % 2], name, "yes")
    assert [name for name, _ in harness.get_shown_verdicts(keys[0])] == list(DOGS)


def test_training_uses_later_verdict_when_overlapping_verdicts_conflict(harness, dog_key):
    harness.save_verdict(dog_key, "day1/cam0.wav", "no", (0.2, 2))
    assert harness.train_positives(harness.get_file(dog_key)) == {"dog": set(DOGS) - {"day1/cam0.wav"}}


def test_review_keeps_rows_and_columns_when_saved_by_spreadsheet(harness, dog_key):
    ids, file = list(map(harness.get_id, DOGS)), harness.get_file(dog_key)
    rows = [f"{ids[0]};{ids[0]};dog;;;Y;loud, close", f"{ids[1]};;dog;0,5;1,5;N;", f"{ids[2]};;dog;;;;later", ";;;;;;"]
    file.write_text("\r\n".join(["ID;uri;event;start_s;end_s;Verdict;My Notes", *rows]), "utf-8-sig")
    assert harness.get_shown_verdicts(dog_key) == [("day1/cam0.wav", "yes"), ("day1/cam1.wav", "no")]
    harness.save_verdict(dog_key, "day1/cam3.wav", "yes")
    harness.save_verdict(dog_key, "day1/cam0.wav", "no")
    notes = {row["id"]: row["My Notes"] for row in csv.DictReader(file.read_text().splitlines())}
    assert notes == {ids[0]: "loud, close", ids[1]: "", ids[2]: "later", ids[3]: ""}
    assert [label.relation for label in read_labels(file)] == ["is not", "is", "is not"]
    harness.index_videos({"day1/cam1.wav": 10})
    assert harness.get_shown_verdicts(dog_key) == [("day1/cam3.wav", "yes"), ("day1/cam0.wav", "no")]


@pytest.mark.parametrize("content", [b"id,verdict\nx,maybe\n", b"id,verdict,notes\nx,y,caf\xe9\n", b"a,b\n1,2\n"])
def test_unreadable_review_is_reported_and_not_overwritten(harness, dog_key, content):
    other_key, file = harness.open_search("bell"), harness.get_file(dog_key)
    file.write_bytes(content)
    harness.save_verdict(other_key, "bells/a.wav", "yes")
    harness.index_videos(BELLS)
    assert [review["verdicts"] for review in harness.call_api("GET", "workspace")["reviews"]] == [1, 0]
    body = {"span": {"id": harness.get_id("bells/a.wav"), "start_s": 0, "end_s": 1}, "verdict": "no"}
    assert file.name in harness.call_api("PUT", f"reviews/{dog_key}/verdict", body, 400)["error"]
    assert file.read_bytes() == content


@pytest.mark.parametrize("catalogue", [None, '{"dog'])
def test_verdicts_survive_loss_of_catalogue(harness, dog_key, catalogue):
    harness.call_api("PUT", f"reviews/{dog_key}/name", {"name": "hound"})
    file = harness.root / "reviews" / "searches.json"
    file.write_text(catalogue) if catalogue else file.unlink()
    assert [(row["name"], row["verdicts"]) for row in harness.call_api("GET", "workspace")["reviews"]] == [("hound", 4)]
    harness.store_moments()
    assert harness.call_api("GET", f"reviews/{dog_key}/hits")["hits"]
    assert harness.open_search("dog") == dog_key
    assert harness.call_api("GET", f"reviews/{dog_key}")["name"] == "hound"


@pytest.mark.parametrize("config", ["cluster", "settings.toml"])
def test_training_command_resolves_server_config(harness, dog_key, config, monkeypatch):
    (harness.directory / "settings.toml").write_text("seed = 7")
    monkeypatch.chdir(harness.directory)
    expected = load_settings({"config": config})
    harness.start_server({"config": config})
    arguments = shlex.split(harness.call_api("GET", f"reviews/{dog_key}")["cluster_commands"][0])
    monkeypatch.chdir(harness.root)
    assert load_settings({"config": arguments[arguments.index("--config") + 1]}) == expected


def test_reviews_match_audio_when_restored_into_new_workspace(harness, dog_key):
    shutil.copytree(harness.root / "reviews", harness.directory / "new" / "ws" / "reviews")
    restored = ReviewHarness(harness.directory / "new", {"renamed.wav": 2, "day1/cam0.wav": 10})
    assert restored.get_shown_verdicts(dog_key) == [("renamed.wav", "yes")]


def test_training_is_unaffected_by_other_files_in_reviews_directory(harness, dog_key):
    shutil.copy(harness.get_file(dog_key), harness.get_file("backup"))
    harness.get_file("mine").write_text("path,event,verdict\nbells/a.wav,bell,yes\n")
    positives = harness.train_positives(harness.get_file(dog_key), harness.get_file("mine"))
    assert positives == {"dog": set(DOGS), "bell": {"bells/a.wav"}}


def test_damaged_stored_labels_do_not_stop_indexing(harness, bell_labels, caplog):
    harness.train_model(bell_labels)
    (harness.root / "models" / f"{harness.model.id}.labels.parquet").write_bytes(b"damaged")
    harness.index_videos(BELLS)
    assert "labels" in caplog.text


def test_search_command_ignores_verdicts_on_overwritten_audio(harness, dog_key):
    harness.index_videos({"day1/cam0.wav": 10})
    harness.move_videos({"day1/cam1.wav": "moved.wav"})
    harness.store_moments()
    hits = medspark.search(harness.root, like="moved.wav", labels=harness.get_file(dog_key), unlabelled=True)
    assert set(map(harness.get_name, hits["id"].to_pylist())) == {"day1/cam0.wav", *RAIN, *BELLS}


def test_verdict_file_without_ids_follows_audio_when_passed_again(harness):
    file = harness.directory / "verdicts.csv"
    file.write_text("path,event,verdict\n" + "".join(f"media/day1/cam{index}.wav,dog,yes\n" for index in range(3)))
    harness.train_model(file)
    harness.move_videos({"day1/cam0.wav": "moved.wav"})
    harness.index_videos({"day1/cam1.wav": 10})
    assert harness.train_positives(file) == {"dog": {"moved.wav", "day1/cam2.wav"}}
