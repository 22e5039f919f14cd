"""Pretrained encoders: the real whisper-tiny, and an AST of the real class with tiny random weights."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from checkpoints import save_tiny_ast
from support import FAST_TRAINING_SETTINGS, make_sine_wave

import medspark
from medspark.features.encoders import load_encoder
from medspark.features.encoders.whisper import Whisper

WHISPER = "openai/whisper-tiny"
NOISE = np.random.default_rng(0).standard_normal(30 * 16_000).astype(np.float32) / 10 + make_sine_wave(30)


@pytest.fixture(scope="module")
def ast_checkpoint(tmp_path_factory):
    return save_tiny_ast(tmp_path_factory.mktemp("ast"), 0)


@torch.inference_mode()
def test_whisper_matches_transformers_on_full_window():
    model, extractor = (
        auto_class.from_pretrained(WHISPER)
        for auto_class in (transformers.AutoModel, transformers.AutoFeatureExtractor)
    )
    inputs = extractor(NOISE, sampling_rate=16_000, return_tensors="pt")["input_features"]
    states = [state.view(60, 25, -1) for state in model.encoder(inputs, output_hidden_states=True).hidden_states]
    expected = torch.cat([states[2].mean(dim=1), (states[1].std(dim=1, correction=0) + 0.01).log()], dim=1)
    np.testing.assert_allclose(Whisper(model, extractor)(torch.from_numpy(NOISE)[None])[0], expected, atol=5e-3)


def test_load_encoder_rejects_invalid_directory(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    for name, message in (("bert", "must be Whisper or AST"), ("absent", "does not exist"), ("", "cannot be loaded")):
        with pytest.raises(medspark.UserError, match=message):
            load_encoder(str(tmp_path / name), 0)


def test_index_adds_encoder_and_later_commands_reuse_it(corpus, workspace, ast_checkpoint, tmp_path):
    checkpoint_directory = shutil.copytree(ast_checkpoint, tmp_path / "ast")
    mil_options = {"settings": FAST_TRAINING_SETTINGS, "detectors": ["mil"]}
    index_result = medspark.index(corpus[0], workspace, settings={"features.encoder": str(checkpoint_directory)})
    assert (index_result["indexed"], index_result["embedded"]) == (0, 42)
    new_video = shutil.copy(corpus[0] / "siren-018.mp4", tmp_path / "new.mp4")
    assert medspark.index(new_video, workspace)["embedded"] == 1

    medspark.train(workspace, labels=corpus[1], **mil_options)
    assert medspark.score(workspace)["scored"] == medspark.status(workspace)["embedded"] == 43
    assert medspark.status(workspace)["models"][0]["encoder"] == str(checkpoint_directory)
    stored_scores = {hit["uri"]: hit["score"] for hit in medspark.search(workspace, event="siren", top=99).to_pylist()}
    (detected_hit,) = medspark.detect(new_video, workspace, event="siren").to_pylist()
    assert detected_hit["score"] == pytest.approx(stored_scores[new_video.as_uri()], rel=1e-3)

    save_tiny_ast(checkpoint_directory, 1)
    with pytest.raises(medspark.UserError, match="not those that this workspace's embeddings came from"):
        medspark.detect(new_video, workspace)


def test_index_stops_before_decoding_when_encoder_cannot_run(corpus, workspace, ast_checkpoint, tmp_path):
    checkpoint_directory = shutil.copytree(ast_checkpoint, tmp_path / "ast")
    # The model cannot process inputs of this length.
    transformers.ASTFeatureExtractor(max_length=100).save_pretrained(checkpoint_directory)
    with pytest.raises(medspark.MedsparkError, match=r"The encoder .*ast cannot be loaded \(RuntimeError"):
        medspark.index(corpus[0], workspace, settings={"features.encoder": str(checkpoint_directory)})
