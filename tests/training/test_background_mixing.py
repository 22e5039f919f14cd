"""Test the mixing of short clips into background segments."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import FAST_TRAINING_SETTINGS, make_targets, write_wav

import medspark
from medspark.commands import synthetic_corpus
from medspark.training import cross_fit
from medspark.training.background_mixing import plan_mixups
from medspark.training.dataset import Dataset

VIDEOS = st.lists(st.tuples(st.sampled_from(["a", "b", ""]), st.floats(0.1, 60), st.integers(-1, 2)), min_size=2)


def make_dataset(videos):
    events, durations_s, folds = zip(*videos, strict=True)
    targets = make_targets([*events, "a"]).select_examples(np.arange(len(events) + 1) < len(events))
    rows = {
        f"v{index}": {"duration_s": duration_s, "status": "ok", "music_ratio": 0}
        for index, duration_s in enumerate(durations_s)
    }
    unused_fields = dict.fromkeys(
        (
            "unlabelled",
            "sample_size",
            "audio_video_count",
            "labelled",
            "test",
            "required_unlabelled_count",
            "window_s",
            "held_out_ids",
            "research_ids",
            "notes",
        )
    )
    return Dataset(
        training=targets,
        folds=np.array(folds),
        videos=rows,
        pseudo_negatives=(),
        pseudo_negative_folds=[],
        max_music_ratio=1,
        **unused_fields,
    )


@given(VIDEOS)
def test_plan_mixups_keeps_clip_and_background_in_one_fold(extra_videos):
    videos = [("a", 2, 0)] * 20 + [("", 25, 0)] * 20 + extra_videos[:15]
    mixups = plan_mixups(make_dataset(videos), frozenset(), 0)
    assert len({mixup.example.key for mixup in mixups}) == len(mixups) >= 40
    for mixup in mixups:
        (event, clip_s, clip_fold) = videos[mixup.source_index]
        (background_event, background_s, background_fold) = videos[int(mixup.background.id[1:])]
        assert event and not background_event
        assert {clip_fold, background_fold} <= {mixup.fold, -1}
        assert 0 <= mixup.example.start_s <= mixup.offset_s <= background_s - clip_s - 1


def test_plan_mixups_skips_long_timed_and_unreadable_examples():
    assert plan_mixups(make_dataset([("a", 10, 0), ("a", 25, 0), ("", 25, 0)]), frozenset(), 0) == []
    dataset = make_dataset([("a", 3, 0), ("", 25, 0)])
    assert len(plan_mixups(dataset, frozenset(), 0)) == 1
    assert plan_mixups(dataset, frozenset(["v0"]), 0) == plan_mixups(dataset, frozenset(["v1"]), 0) == []
    clip, background = dataset.training.examples
    timed_targets = replace(dataset.training, examples=(clip._replace(end_s=2.0), background))
    assert plan_mixups(replace(dataset, training=timed_targets), frozenset(), 0) == []


def test_mixups_improve_detection_in_noise_when_clips_are_clean(corpus, workspace, tmp_path, monkeypatch):
    rows = [line for line in corpus[1].read_text().splitlines()[1:] if ",," in line or line.endswith("test")]
    times_s = np.arange(2 * synthetic_corpus.SAMPLE_RATE_HZ) / synthetic_corpus.SAMPLE_RATE_HZ
    for event, synthesizer in synthetic_corpus.EVENTS.items():
        for clip_index in range(6):
            samples = synthesizer(np.random.default_rng(clip_index), times_s)
            write_wav(
                tmp_path / "clips" / f"{event}{clip_index}.wav",
                samples / np.abs(samples).max() / 2,
                synthetic_corpus.SAMPLE_RATE_HZ,
            )
            rows.append(f"{event}{clip_index}.wav,{event},train")
    (labels := tmp_path / "labels.csv").write_text("\n".join(["path,event,split", *rows]))
    medspark.index(tmp_path / "clips", workspace)

    def get_top_siren_hits():
        medspark.train(workspace, labels=labels, settings=FAST_TRAINING_SETTINGS, detectors=["bow", "linear", "mil"])
        medspark.score(workspace)
        hits = medspark.search(workspace, event="siren", top=99).to_pylist()
        return [hit for hit in hits if hit["id"].endswith(".mp4")][:5]

    hits_with_mixups = get_top_siren_hits()
    monkeypatch.setattr(cross_fit, "plan_mixups", lambda *_: [])
    monkeypatch.setattr(cross_fit, "get_versions", lambda detector: ["without mixups"])
    assert all("/siren-" in hit["id"] for hit in hits_with_mixups)
    assert hits_with_mixups[-1]["score"] > 3 * get_top_siren_hits()[-1]["score"]
