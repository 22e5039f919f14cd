"""The contract of `EncoderSpec`. To test a new encoder, add its setting to `SETTING_FACTORIES`."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from checkpoints import save_tiny_ast
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import ENV, make_sine_wave

from medspark.audio.track import AudioBlock
from medspark.core.location import Location
from medspark.features.encoders import ENCODER_SPECS, resolve_spec
from medspark.features.encoders.embedder import embed_blocks
from medspark.features.extract import extract_audio_features
from medspark.features.layout import SAMPLE_RATE, SEGMENT_S
from medspark.features.moments.classes import CLASS_COUNT
from medspark.features.settings import FeatureSettings
from medspark.workspace.embeddings import (
    build_embeddings_row,
    extract_stored_embeddings,
    get_class_head,
    get_model_file,
    list_embeddings_tables,
    open_embeddings_table,
)
from medspark.workspace.workspace import Workspace

SAMPLES = np.random.default_rng(0).standard_normal(12 * SAMPLE_RATE).astype(np.float32) / 10 + make_sine_wave(12)
SETTING_FACTORIES = {
    "yamnet": lambda request, directory: str(request.getfixturevalue("data") / "yamnet" / "yamnet.tflite"),
    "whisper": lambda request, directory: "openai/whisper-tiny",
    "ast": lambda request, directory: save_tiny_ast(directory, seed=0),
}


@pytest.fixture(scope="module", params=SETTING_FACTORIES)
def setting(request, tmp_path_factory):
    return SETTING_FACTORIES[request.param](request, tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="module")
def spec(setting):
    return resolve_spec(setting)


@pytest.fixture(scope="module")
def encoder_workspace(setting, spec, tmp_path_factory):
    workspace = Workspace.open(tmp_path_factory.mktemp("workspace"), create=True)
    if spec.is_single_file:
        spec.install_model_file(setting, get_model_file(workspace, spec))
    return workspace


@pytest.fixture(scope="module")
def encoder(spec, encoder_workspace):
    return spec.load_encoder(0, get_model_file(encoder_workspace, spec))


@pytest.fixture(scope="module")
def embeddings(encoder):
    return embed_blocks(encoder, [SAMPLES[: 2 * SAMPLE_RATE]])


def test_recorded_name_resolves_to_same_spec(setting, spec):
    normalized = spec.normalize_setting(setting)
    assert spec.normalize_setting(normalized) == normalized
    assert resolve_spec(spec.name) == resolve_spec(normalized) == pickle.loads(pickle.dumps(spec)) == spec


def test_spec_uses_index_sample_rate_and_hop(spec):
    assert (spec.sample_rate, spec.hop_size_s) == (SAMPLE_RATE, SEGMENT_S)


def test_embeddings_match_spec(spec, encoder, embeddings):
    assert embeddings.dtype == spec.storage_type
    assert spec.output_widths["embeddings"] in (None, embeddings.shape[1])
    assert spec.pinned_fingerprint in (None, encoder.fingerprint)
    converted = spec.convert_for_detectors(embeddings)
    assert (converted.dtype, converted.shape) == (np.float32, embeddings.shape)


def test_embed_batch_treats_windows_independently(spec, encoder):
    segment_count = min(2, encoder.window_segments)
    window_samples = segment_count * spec.hop_samples + 2 * encoder.margin_samples
    windows = np.stack([SAMPLES[:window_samples], make_sine_wave(12, frequency_hz=3000)[:window_samples] / 100])
    batched = encoder.embed_batch(windows)
    assert batched.shape[:2] == (2, segment_count)
    assert not np.array_equal(*batched)
    separate = np.concatenate([encoder.embed_batch(window[None]) for window in windows])
    np.testing.assert_allclose(batched, separate, rtol=2e-3, atol=2e-3)  # One step of half precision.


@settings(max_examples=4)
@given(sample_count=st.integers(1, 150_000), block_count=st.integers(2, 9))
@example(sample_count=11_800, block_count=7)
@example(sample_count=12_200, block_count=7)
@example(sample_count=80_000, block_count=7)
@example(sample_count=128_000, block_count=2)
@example(sample_count=131_799, block_count=2)
@example(sample_count=131_841, block_count=2)
@example(sample_count=171_111, block_count=7)
def test_embed_blocks_returns_one_row_per_segment_for_any_block_size(encoder, sample_count, block_count):
    samples = SAMPLES[:sample_count]
    expected = embed_blocks(encoder, [samples])
    assert len(expected) == len(extract_audio_features([AudioBlock(samples, SAMPLE_RATE)], FeatureSettings()).segments)
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(embed_blocks(encoder, np.array_split(samples, block_count)), expected)


def test_embeddings_round_trip_through_table(setting, encoder_workspace, embeddings):
    table = open_embeddings_table(encoder_workspace, setting)
    (file,) = table.write([build_embeddings_row(table, dict.fromkeys(("id", "uri", "revision"), "video"), embeddings)])
    (listed_table,) = list_embeddings_tables(encoder_workspace)
    (rows,) = listed_table.read(file)
    actual = extract_stored_embeddings(listed_table, rows)["video"]
    np.testing.assert_array_equal(actual.reshape(embeddings.shape), embeddings, strict=True)


def test_exported_files_load_same_encoder(spec, encoder, encoder_workspace, embeddings, tmp_path):
    for name, content in spec.export_files(get_model_file(encoder_workspace, spec)).items():
        (tmp_path / name).write_bytes(content)
    assert (tmp_path / spec.file_name).is_file()
    if spec.is_single_file:
        reloaded = spec.load_encoder(0, Location.parse(tmp_path / spec.file_name))
    else:
        reloaded = resolve_spec(str(tmp_path)).load_encoder(0)
    assert reloaded.fingerprint == encoder.fingerprint
    np.testing.assert_array_equal(embed_blocks(reloaded, [SAMPLES[: 2 * SAMPLE_RATE]]), embeddings)


def test_class_head_scores_each_named_class(spec, encoder_workspace, embeddings):
    class_head = get_class_head(encoder_workspace, spec.name)
    assert (class_head is None) == (spec.class_head is None)
    if class_head is not None:
        assert len(set(class_head.read_class_names())) == CLASS_COUNT
        assert class_head.compute_log_odds(spec.convert_for_detectors(embeddings)).shape == (
            CLASS_COUNT,
            len(embeddings),
        )


def test_resolving_specs_imports_no_runtime_or_decoder():
    names = [*(spec.name for spec in ENCODER_SPECS), "model.tflite", "openai/whisper-tiny"]
    program = f"""
import sys, medspark.decoding.client
from medspark.features.encoders import resolve_spec
for name in {names!r}: resolve_spec(name).normalize_setting(name)
print(sorted({{"torch", "transformers", "ai_edge_litert", "av", "numba"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], env=ENV, text=True) == "[]\n"
