"""Deleting videos and events from, and renaming events in, the reviews and the models' stored labels."""

import pytest
from judged_workspace import ReviewHarness

import medspark
from medspark.web.query import SearchRequest
from medspark.workspace.label_edits import LabelChanges, delete_event_labels, delete_video_labels, rename_event_labels
from medspark.workspace.reviews import get_clip_name


@pytest.fixture
def harness(tmp_path):
    return ReviewHarness(tmp_path, {"secret.wav": 0, "a.wav": 1, "b.wav": 2, "c.wav": 3})


def open_clip(harness, title, content):
    file = harness.root / "reviews" / "clips" / get_clip_name(content)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return harness.app_state.reviews.open_review(SearchRequest(kind="clip", title=title, clip=file.name), []).key


def test_delete_video_labels_removes_file_name_and_keeps_other_verdicts(harness):
    key = harness.open_moment("secret.wav")
    harness.save_verdict(key, "secret.wav", "yes")
    harness.save_verdict(key, "a.wav", "yes")
    labels = harness.write_labels("secret,bell\nb.wav,bell\n")
    harness.train_model(labels)
    harness.train_model(harness.get_file(key))
    harness.move_videos({"secret.wav": "new/secret.wav"})
    (harness.directory / "media" / "new").mkdir(parents=True)
    (harness.directory / "media" / "new" / "secret.wav").write_bytes(b"whole file")
    for title, content in (("secret.wav", b"excerpt"), ("renamed.wav", b"whole file"), ("other.wav", b"other file")):
        open_clip(harness, title, content)

    changes = delete_video_labels(harness.workspace, [harness.get_id("new/secret.wav")])
    assert (changes.verdict_count, changes.stored_label_count, changes.query_count, changes.clip_count) == (1, 3, 3, 2)
    assert changes.renamed_events["secret at 0:00"] == "event 1"
    assert harness.find_text("secret") == [f"{harness.model.id}.json"]  # The caller renames the model's event.
    assert [file.read_bytes() for file in (harness.root / "reviews" / "clips").iterdir()] == [b"other file"]
    harness.prune_videos("new/secret.wav")
    (review,) = harness.call_api("GET", "workspace")["reviews"]
    assert harness.get_shown_verdicts(review["key"]) == [("a.wav", "yes")]
    assert harness.train_positives(harness.get_file(review["key"])) == {"bell": {"b.wav"}, "event 1": {"a.wav"}}


def test_delete_video_labels_finds_pruned_and_overwritten_audio(harness):
    key = harness.open_search("dog")
    for name in ("secret.wav", "a.wav", "b.wav"):
        harness.save_verdict(key, name, "yes")
    harness.train_model(harness.get_file(key))
    harness.prune_videos("secret.wav")
    harness.index_videos({"a.wav": 9})
    video_ids = [harness.get_id("secret.wav"), harness.get_id("a.wav")]
    assert delete_video_labels(harness.workspace, video_ids) == LabelChanges(verdict_count=2, stored_label_count=2)
    assert delete_video_labels(harness.workspace, video_ids) == LabelChanges(verdict_count=0, stored_label_count=0)
    assert harness.find_text("secret") == harness.find_text("/a.wav") == []


def test_delete_video_labels_changes_nothing_when_review_is_unreadable(harness):
    key = harness.open_search("dog")
    harness.save_verdict(key, "secret.wav", "yes")
    harness.get_file("other").write_text("id,verdict\nx,maybe\n")
    with pytest.raises(medspark.UserError, match=r"other\.csv"):
        delete_video_labels(harness.workspace, [harness.get_id("secret.wav")])
    assert harness.get_shown_verdicts(key) == [("secret.wav", "yes")]


def test_delete_event_labels_removes_verdicts_searches_and_clips(harness):
    key = open_clip(harness, "dog.wav", b"clip")
    harness.save_verdict(key, "a.wav", "yes")
    bells = harness.write_labels("c.wav,bell\n", "bells.csv")
    harness.train_model(harness.write_labels("b.wav,Dog\n"), harness.get_file(key), bells)
    expected = LabelChanges(verdict_count=1, stored_label_count=2, query_count=1, clip_count=1)
    assert delete_event_labels(harness.workspace, "DOG") == expected
    assert not harness.get_file(key).exists()
    assert harness.train_positives(bells) == {"bell": {"c.wav"}}


def test_rename_event_labels_keeps_verdicts_attached(harness):
    key = harness.open_search("dog")
    for name in ("a.wav", "secret.wav"):
        harness.save_verdict(key, name, "yes")
    harness.train_model(harness.write_labels("b.wav,Dog\n"), harness.get_file(key))
    with pytest.raises(medspark.UserError, match="background"):
        rename_event_labels(harness.workspace, "dog", "none")
    assert rename_event_labels(harness.workspace, "DOG", "=hound") == LabelChanges(
        verdict_count=2, stored_label_count=3
    )
    assert harness.call_api("GET", f"reviews/{key}")["name"] == "=hound"
    harness.save_verdict(key, "secret.wav", None)
    bells = harness.write_labels("c.wav,bell\n", "bells.csv")
    assert harness.train_positives(bells) == {"=hound": {"a.wav", "b.wav"}, "bell": {"c.wav"}}
