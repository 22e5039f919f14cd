"""`--sound` and `sounds`, on real recordings."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import soundfile
import soxr
from support import assert_succeeded, run_cli, write_wav

import medspark
from medspark.features.encoders import yamnet
from medspark.retrieval.sounds import find_classes


def load_waveform(file):
    samples, sample_rate = soundfile.read(file, dtype="float32", always_2d=True)
    return soxr.resample(samples.mean(axis=1), sample_rate, 16_000).clip(-1, 1)


@pytest.fixture(scope="module")
def farm_collection(spark, data, tmp_path_factory):
    directory, clips_directory = tmp_path_factory.mktemp("farm"), data / "esc10" / "audio"
    for event in ("rooster", "rain", "baby_cry"):
        for index, file in enumerate(sorted((clips_directory / event).iterdir())[:30:5]):
            shutil.copy(file, directory / f"{event}-{index}.ogg")
    rooster, rain = load_waveform(directory / "rooster-1.ogg"), load_waveform(directory / "rain-0.ogg")
    write_wav(directory / "morning.wav", np.concatenate([rain, rooster, rain, rain, rooster]))
    workspace = tmp_path_factory.mktemp("ws")
    medspark.index(directory, workspace, encoder=data / "yamnet" / "yamnet.tflite")
    return directory, workspace


def test_sound_search_ranks_by_yamnet_class_score(farm_collection, data):
    directory, workspace = farm_collection
    hits = medspark.search(workspace, sound="baby CRY", top=99).to_pylist()
    assert len(hits) == 19
    assert all("baby_cry" in hit["uri"] for hit in hits[:5])
    assert (hits[0]["event"], hits[0]["model"], hits[0]["detected"]) == ("Baby cry, infant cry", "yamnet", True)

    model = (data / "yamnet" / "yamnet.tflite").read_bytes()
    weights, biases = yamnet.parse_class_layer(model)
    embeddings = yamnet.dequantise(yamnet.embed_waveform(model, load_waveform(directory / "morning.wav")))
    expected = (embeddings @ weights.T + biases)[:, yamnet.parse_class_names(model).index("Rain")].max()
    (score,) = medspark.search(workspace, sound="Rain", video=(directory / "morning.wav").as_uri())["score"].to_pylist()
    assert np.log(score / (1 - score)) == pytest.approx(expected, abs=0.25)


def test_detect_matches_search(farm_collection):
    directory, workspace = farm_collection
    for occurrences in (False, True):
        query = {"sound": ["Crowing"], "occurrences": occurrences}
        assert medspark.detect(directory, workspace, **query) == medspark.search(workspace, **query, top=999)
    hits = medspark.detect(directory / "morning.wav", workspace, sound="Crowing", occurrences=True, detected=True)
    assert sorted(start // 5 for start in np.array(hits["start_s"]) + 0.5) == [1, 4]


def test_sounds_counts_detected_videos(farm_collection):
    sound_table = pyarrow.csv.read_csv(
        pa.py_buffer(assert_succeeded(run_cli("sounds", "-w", farm_collection[1], "--csv")).encode())
    )
    assert len(sound_table) == 521
    for row in sound_table.to_pylist()[:3]:
        detected_count = len(medspark.search(farm_collection[1], sound=row["sound"], detected=True, top=99))
        assert (row["videos"], row["share"]) == (detected_count, pytest.approx(detected_count / 19))


def test_verdicts_rerank_sound_search(farm_collection):
    review = medspark.search(farm_collection[1], sound=["Crowing", "Baby cry"], unlabelled=True, top=8).to_pandas()
    review["verdict"] = ["no" if "baby" in uri else "yes" for uri in review["uri"]]
    hits = medspark.search(farm_collection[1], sound=["Crowing", "Baby cry"], labels=review, top=99)
    assert not any("baby" in uri for uri in hits["uri"].to_pylist()[:6])
    assert {hit["event"] for hit in hits.to_pylist() if "baby" in hit["uri"]} == {"Baby cry, infant cry"}


def test_find_classes_suggests_similar_names(data):
    names = yamnet.parse_class_names((data / "yamnet" / "yamnet.tflite").read_bytes())
    assert [find_classes(name.upper(), names) for name in names] == [dict([pair]) for pair in enumerate(names)]
    for misspelling, expected_suggestion in (
        ("dgo", "Dog"),
        ("sirens", "Siren"),
        ("barking", "Bark"),
        ("gun shot", "Gunshot"),
    ):
        with pytest.raises(medspark.UserError, match=f"nearest are: [^.]*{expected_suggestion}"):
            find_classes(misspelling, names)
