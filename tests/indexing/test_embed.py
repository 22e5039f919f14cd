"""Embeddings are computed in the same decoding pass as the features."""

import shutil

import numpy as np
import pytest
from support import get_index_counts, make_sine_wave, write_wav

import medspark
from medspark.core.location import Location
from medspark.decoding.client import decoder_process
from medspark.decoding.files import decode_file
from medspark.features.encoders import yamnet
from medspark.indexing.encoder_setup import load_encoder_reference
from medspark.inputs.settings import IndexSettings
from medspark.workspace.embeddings import EmbeddingReader, open_embeddings_table
from medspark.workspace.index_table import build_has_features_mask, read_videos
from medspark.workspace.workspace import Workspace

pytestmark = pytest.mark.usefixtures("spark")


def read_stored_videos(workspace_path):
    workspace = Workspace.open(workspace_path)
    index, table = workspace.index, open_embeddings_table(workspace, "yamnet")
    files = index.load_snapshot().files
    embeddings = EmbeddingReader(
        table=table, containing_files={file.name: table.load_snapshot().files for file in files}
    )
    return {
        Location.parse(video.id).name: video
        for file in files
        for video in read_videos(
            index,
            file,
            ["segments"],
            build_has_features_mask(index.read_columns(file, ["status"])),
            embeddings.read_embeddings,
        )
    }


def test_embeddings_track_changed_videos_when_workspace_moves(data, tmp_path, monkeypatch):
    monkeypatch.setenv("MEDSPARK_YAMNET_URL", "unreachable://nothing-may-be-downloaded")
    source, model_file = tmp_path / "videos", shutil.copy(data / "yamnet" / "yamnet.tflite", tmp_path / "1.tflite")
    model = model_file.read_bytes()
    write_wav(source / "old.wav", make_sine_wave())
    write_wav(source / "changed.wav", make_sine_wave())
    medspark.index(source, tmp_path / "first")
    assert medspark.index(source, tmp_path / "first", encoder=model_file)["embedded"] == 2

    model_file.unlink()
    workspace = (tmp_path / "first").rename(tmp_path / "moved")
    noise = np.random.default_rng(0).integers(-3000, 3000, 48_000).astype(np.float32)
    write_wav(source / "changed.wav", (noise + np.sign(noise) / 2) / 32767)
    write_wav(source / "new.wav", make_sine_wave(1))
    write_wav(source / "silent.wav", make_sine_wave(amplitude=0))
    monkeypatch.setattr(
        "medspark.indexing.embeddings.EmbeddingsTable.prepare_executors",
        lambda *_: pytest.fail("a file was decoded twice"),
    )
    result = medspark.index(source, workspace)

    assert (*get_index_counts(result), result["embedded"]) == (3, 1, 0, 2)
    status = medspark.status(workspace)
    assert (status["features"]["encoder"], status["embedded"]) == ("yamnet", 3)
    videos = read_stored_videos(workspace)
    assert {name: video.duration_s for name, video in videos.items()} == {"old.wav": 2, "changed.wav": 3, "new.wav": 1}
    stored_embeddings = videos["changed.wav"].arrays["embeddings"]
    assert stored_embeddings.dtype == np.float32
    np.testing.assert_allclose(
        stored_embeddings**2, yamnet.dequantise(yamnet.embed_waveform(model, noise / 32768)), atol=1e-5
    )
    moved_workspace = Workspace.open(workspace)
    encoder = load_encoder_reference(moved_workspace, "yamnet")
    decoded_file = decode_file(
        "id", Location.parse(source / "changed.wav"), moved_workspace.features, encoder, IndexSettings()
    )
    decoder_process.close()
    assert decoded_file.duration_s == 3
    np.testing.assert_array_equal(np.sqrt(yamnet.dequantise(decoded_file.extracted.embeddings)), stored_embeddings)
