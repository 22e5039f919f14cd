"""Test the report's content, and the page in a real browser."""

import csv
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import FAST_TRAINING_SETTINGS, make_sine_wave, make_targets, write_wav

import medspark
from medspark.evaluation.aggregate import RankingPredictions
from medspark.evaluation.assessment import build_assessments
from medspark.evaluation.operating_points import round_score_down
from medspark.evaluation.report import select_report_examples
from medspark.evaluation.settings import ReportSettings

MARKUP_EVENT = '<img src=x onerror="document.title=1"> & {{ 7 * 7 }}'


def make_scored_test_set(labels, scores):
    """Return a test set with `labels`, and predictions with `scores` and thresholds of 0.5."""
    targets = make_targets(labels)
    scores = np.reshape(scores, targets.label_matrix.shape)
    test_set = SimpleNamespace(targets=targets, testable=np.ones(len(targets.events), bool))
    return test_set, RankingPredictions(scores=scores, thresholds=np.full(scores.shape, 0.5), window_scores=[])


@given(st.lists(st.floats(0, 1), min_size=8, max_size=8))
def test_select_report_examples_matches_each_heading(scores):
    selected = {}
    for example in select_report_examples(
        *make_scored_test_set(["dog"] * 4 + [""] * 4, scores), ReportSettings(cases=2)
    ):
        selected.setdefault(example.category, []).append((example.example_index < 4, scores[example.example_index]))
    true_positives, false_negatives, false_positives, true_negatives = (
        sorted(((is_dog, score) for score in class_scores if (score >= 0.5) == is_detected), reverse=True)
        for is_dog, class_scores in ((True, scores[:4]), (False, scores[4:]))
        for is_detected in (True, False)
    )
    expected = {
        "Best finds": true_positives[:2],
        "Worst misses": false_negatives[::-1][:2],
        "No misses; the weakest finds": [] if false_negatives else true_positives[:1:-1],
        "Worst false alarms": false_positives[:2],
        "No false alarms; the closest calls": [] if false_positives else true_negatives[:2],
    }
    assert selected == {heading: examples for heading, examples in expected.items() if examples}


def test_assessments_sort_by_skill_and_include_advice():
    cats, dogs = [[1, 0]] * 8 + [[1, 1]] * 2, [[0, 1]] * 3 + [[0, 0]] * 7
    measures = {"positives": 10, "chance_ap": 0.5}
    by_event = {"cat": {**measures, "recall": 1, "ap": 1}, "dog": {**measures, "recall": 0.3, "ap": 0.6}}
    dog, cat = build_assessments(*make_scored_test_set(["cat"] * 10 + ["dog"] * 10, cats + dogs), by_event)
    assert (dog.name, dog.grade, dog.true_positive_count, dog.false_alarm_count) == ("dog", "poorly", 3, 2)
    assert re.search("those that it missed.*more of “cat”", " ".join(dog.advice))
    assert (cat.name, cat.grade, cat.true_positive_count, cat.false_alarm_count, cat.advice) == (
        "cat",
        "well",
        10,
        0,
        [],
    )


@pytest.fixture(scope="module")
def evaluation_result(corpus, indexed, tmp_path_factory):
    """An evaluation with HTML markup in an event's name, and in the name of a silent file that must be a miss."""
    directory = tmp_path_factory.mktemp("report")
    workspace = shutil.copytree(indexed, directory / "ws")
    silent_file = write_wav(directory / '<b onclick="x">bold&amp;.wav', make_sine_wave(amplitude=0))
    medspark.index(silent_file, workspace)
    with open(corpus[1]) as input_file, open(directory / "labels.csv", "w", newline="") as output_file:
        rows = [[MARKUP_EVENT if value == "siren" else value for value in row] for row in csv.reader(input_file)]
        csv.writer(output_file).writerows([*rows, [silent_file.name, MARKUP_EVENT, "test"]])
    metrics = medspark.evaluate(
        workspace, labels=directory / "labels.csv", settings=FAST_TRAINING_SETTINGS, detectors=["bow", "mil"]
    )
    return {**metrics, "silent": silent_file}


def test_report_plays_offline_and_escapes_names(evaluation_result, browser):
    page, requests, errors = browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url.partition(":")[0]))
    page.on("console", lambda message: errors.append(message.text))
    page.goto(f"file://{evaluation_result['report']}")

    maps = page.locator("#detectors tbody tr td:nth-child(2)").all_inner_texts()
    assert maps == [f"{evaluation_result['detectors'][name]['map']:.3f}" for name in ("fused", "bow", "mil")]
    assert page.locator("#corpus tbody td").all_inner_texts() == ["42", "0", "1", "0", "0"]
    assert sum(int(value or 0) for value in page.locator("#confusion td").all_inner_texts()) == 15
    events = page.locator("#findings .event").all_inner_texts()
    assert sorted(events) == [MARKUP_EVENT, "applause", "engine"]
    assert page.locator("section h3").all_inner_texts() == events
    thresholds = page.locator("#points td:nth-child(3) strong").all_inner_texts()
    assert thresholds == [
        str(round_score_down(evaluation_result["detectors"]["fused"]["events"][event]["threshold"])) for event in events
    ]
    assert (
        str(evaluation_result["silent"])
        in page.locator(".kind", has_text="Worst misses").locator(".name").all_inner_texts()
    )
    assert page.locator("img, b, script").count() == 0
    assert page.locator("svg.chart polyline").count() == 3 * 2 * 3
    assert page.locator("audio").count() == page.locator("svg.timeline").count() == page.locator(".case").count() - 1
    duration_s = page.locator("audio").first.evaluate(
        "audio => new Promise((done, fail) => { audio.oncanplay = () => done(audio.duration); "
        "audio.onerror = fail; audio.load() })"
    )
    assert duration_s == pytest.approx(4, abs=0.3)
    assert (set(requests) - {"data"}, requests.count("file"), errors) == ({"file"}, 1, [])


def test_report_supports_narrow_viewport_and_dark_mode(evaluation_result, browser):
    page = browser.new_page(viewport={"width": 360, "height": 740}, color_scheme="dark")
    page.goto(f"file://{evaluation_result['report']}")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert max(map(int, re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor")))) < 40
