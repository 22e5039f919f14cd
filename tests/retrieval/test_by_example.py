"""`search --like`, and reranking by verdicts."""

import csv
import io

import numpy as np
import pytest
from support import assert_succeeded, make_sine_wave, run_cli, write_media, write_wav

import medspark
from medspark.core.location import Location
from medspark.retrieval.timelines import compute_timelines

WHITE_NOISE = np.random.default_rng(0).standard_normal(16_000 * 60).astype(np.float32) / 30


def get_file_names(hits):
    return [Location.parse(uri).name for uri in hits["uri"].to_pylist()]


def write_review(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture(scope="module")
def beep_workspace_and_clip(spark, tmp_path_factory):
    """A workspace (60 s of noise with beeps at 10, 30 and 50 s, and three short files), and a clip of one beep."""
    directory, samples = tmp_path_factory.mktemp("beeps"), WHITE_NOISE.copy()
    for start_s in (10, 30, 50):
        samples[start_s * 16_000 : (start_s + 2) * 16_000] += make_sine_wave(2, 900) * (make_sine_wave(2, 4) > 0)
    write_wav(directory / "videos" / "long.wav", samples)
    write_wav(
        directory / "videos" / "paused.wav",
        np.concatenate([make_sine_wave(3, 200), make_sine_wave(6, amplitude=0), make_sine_wave(3, 200)]),
    )
    for name, short_samples in (("hiss", WHITE_NOISE[:48_000]), ("high", make_sine_wave(3, 3000))):
        write_wav(directory / "videos" / f"{name}.wav", short_samples)
    medspark.index(directory / "videos", directory / "ws")
    return directory / "ws", write_media(directory / "beep.m4a", samples[30 * 16_000 : 32 * 16_000])


def test_like_accepts_file_id_or_name_without_model(corpus, indexed):
    file = corpus[0] / "siren-020.mp4"
    hits = medspark.search(indexed, like=file, top=4)
    assert get_file_names(hits)[0] == file.name
    assert all("siren" in name for name in get_file_names(hits))
    assert {(hit["event"], hit["detected"], hit["model"]) for hit in hits.to_pylist()} == {(None, None, None)}
    for name in (file.as_uri(), "siren-020", "SIREN-020.mp4"):
        assert medspark.search(indexed, like=name, top=4) == hits
    assert medspark.search(indexed, like=file, min_score=hits["score"][2].as_py()) == hits[:3]
    assert medspark.search(indexed, like=file, top=99)[:4] == hits


def test_like_combines_clips_in_any_order(corpus, indexed):
    clips = [corpus[0] / "siren-020.mp4", "engine-010"]
    hits = medspark.search(indexed, like=clips, top=10)
    assert {name.split("-")[0] for name in get_file_names(hits)[:5]} == {"siren", "engine"}
    assert get_file_names(medspark.search(indexed, like=clips[::-1], top=10)) == get_file_names(hits)


def test_like_finds_source_span_and_all_occurrences(beep_workspace_and_clip):
    workspace, clip = beep_workspace_and_clip
    (hit,) = medspark.search(workspace, like=clip, top=1).to_pylist()
    assert (hit["uri"].endswith("long.wav"), hit["score"] > 0.95) == (True, True)
    assert (hit["start_s"], hit["end_s"]) in ((29, 32), (30, 33))
    hits = medspark.search(workspace, like=clip, occurrences=True, top=3).sort_by("start_s").to_pylist()
    for occurrence, start_s in zip(hits, (10, 30, 50), strict=True):
        assert start_s - 3 <= occurrence["start_s"] <= start_s < start_s + 1 < occurrence["end_s"] <= start_s + 5
    times_s, scores = compute_timelines(workspace, [hit["id"]], like=clip)[hit["id"]]
    assert (scores.max(), times_s[scores.argmax()]) == (hit["score"], hit["start_s"] + 1.5)


def test_like_uses_only_requested_span(beep_workspace_and_clip, tmp_path):
    query = write_wav(tmp_path / "query.wav", np.concatenate([make_sine_wave(3, 3000), make_sine_wave(3, 200)]))
    for span, expected_name in (({"end_s": 2.5}, "high.wav"), ({"start_s": 3.5}, "paused.wav")):
        assert get_file_names(medspark.search(beep_workspace_and_clip[0], like=query, **span))[0] == expected_name
    hits = medspark.search(beep_workspace_and_clip[0], like="long", start_s=49, end_s=52)
    assert hits["start_s"][0].as_py() % 20 in (9, 10)


def test_like_rejects_unusable_clips(beep_workspace_and_clip, tmp_path):
    workspace, clip = beep_workspace_and_clip
    (tmp_path / "notes.mp4").write_text("not a video")
    for query, message in (
        ({"like": write_wav(tmp_path / "silent.wav", make_sine_wave(amplitude=0))}, "silent"),
        ({"like": "paused", "start_s": 4, "end_s": 8}, "silent from 0:04"),
        ({"like": workspace.parent / "videos" / "paused.wav", "start_s": 4, "end_s": 8}, "silent from 0:04"),
        ({"like": write_wav(tmp_path / "click.wav", make_sine_wave(0.1))}, "too short"),
        ({"like": "long", "start_s": 10, "end_s": 10.1}, "too short"),
        ({"like": tmp_path / "notes.mp4"}, "no sound to search by"),
        ({"like": "absent"}, "neither a file nor an indexed video"),
        ({"like": clip, "start_s": 99}, "start_s is 99, but the audio duration"),
        ({"like": "long", "start_s": 60}, "duration is 60.0 s"),
        ({"like": clip, "detected": True}, "no threshold"),
    ):
        with pytest.raises(medspark.UserError, match=message):
            medspark.search(workspace, **query)


def test_verdict_excludes_only_its_span(beep_workspace_and_clip, tmp_path):
    workspace, clip = beep_workspace_and_clip
    query = {"like": clip, "occurrences": True, "unlabelled": True}
    first_hit = medspark.search(workspace, **query, top=1).to_pylist()[0]
    assert (first_hit["event"], first_hit["verdict"]) == ("beep", None)
    review = write_review(tmp_path / "review.csv", [{**first_hit, "verdict": "yes"}])
    other_starts_s = medspark.search(workspace, **query, labels=review, top=2)["start_s"].to_pylist()
    assert sorted(round(start, -1) for start in (first_hit["start_s"], *other_starts_s)) == [10, 30, 50]


def test_verdicts_rerank_hits_and_train_accepts_same_file(corpus, workspace, tmp_path):
    """The clip contains only noise, so only the verdicts can raise the rank of the engine videos."""
    clip = corpus[0] / "background-030.mp4"
    search_arguments = ("search", "-w", workspace, "--like", clip, "--unlabelled", "--top", 30)
    rows = list(csv.DictReader(io.StringIO(assert_succeeded(run_cli(*search_arguments, "--name", "=engine")))))
    query = {"like": clip, "top": 99}
    engine_hits = medspark.search(workspace, like="engine-010", name="=engine", unlabelled=True, top=4).to_pylist()
    negatives = [{**row, "verdict": "no"} for row in rows if "engine-" not in row["id"]][:20]
    review = write_review(tmp_path / "review.csv", [*negatives, *({**row, "verdict": "yes"} for row in engine_hits)])

    assert sum("engine" in name for name in get_file_names(medspark.search(workspace, **query))[:5]) <= 2
    hits = medspark.search(workspace, **query, labels=review, unlabelled=True)
    assert len(hits) == 42 - 24
    assert all("engine" in name for name in get_file_names(hits)[:4])
    assert set(hits["event"].to_pylist()) == {"=engine"}
    detected = medspark.search(workspace, **query, labels=review, detected=True)
    uncertain_hits = medspark.search(workspace, **{**query, "top": 2}, labels=review, detected=True, uncertain=True)
    assert get_file_names(uncertain_hits) == get_file_names(detected)[::-1][:2]
    with pytest.raises(medspark.UserError, match="no rows for 'siren'"):
        medspark.search(workspace, **query, labels=review, name="siren")

    settings = {"mil.steps": 20, "mil.width": 8}
    assert medspark.train(workspace, labels=review, detectors=["mil"], settings=settings)["events"] == ["=engine"]
    assert len(medspark.search(workspace, **query, name="=engine", unlabelled=True)) == 42 - 24


def test_reranking_ignores_test_split(corpus, indexed, tmp_path):
    with open(corpus[1]) as file:
        rows = list(csv.DictReader(file))
    training_labels = write_review(tmp_path / "training.csv", [row for row in rows if row["split"] == "train"])
    query = {"like": "siren-020", "name": "siren", "top": 9}
    hits = medspark.search(indexed, **query, labels=corpus[1])
    assert hits == medspark.search(indexed, **query, labels=training_labels)
    assert all("siren" in name for name in get_file_names(hits))
