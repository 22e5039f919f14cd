"""Compare YAMNet with Google's unmodified graph. Downloads use a server on loopback."""

import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from support import make_sine_wave

from medspark.core.errors import UserError
from medspark.features.encoders import yamnet
from medspark.features.settings import FeatureSettings
from medspark.indexing.encoder_setup import prepare_encoder
from medspark.workspace.workspace import Workspace

NOISE = np.random.default_rng(0).standard_normal(160_000).astype(np.float32) / 10
SAMPLES = np.concatenate(
    [make_sine_wave(3), NOISE[:48_000], np.zeros(32_000, np.float32), NOISE * make_sine_wave(10, frequency_hz=3)]
)


@pytest.fixture(scope="module")
def model_file(data):
    return data / "yamnet" / "yamnet.tflite"


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    """Yield the directory of a loopback server that replaces Google's. The download cache starts empty."""
    directory = tmp_path / "mirror"
    directory.mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        monkeypatch.setenv("MEDSPARK_YAMNET_URL", f"http://127.0.0.1:{server.server_port}/yamnet.tflite")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield directory
        server.shutdown()


@pytest.mark.filterwarnings("ignore:.*experimental_preserve_all_tensors")
def test_embeddings_and_classes_match_full_graph_on_centred_windows(model_file):
    model = model_file.read_bytes()
    interpreter = Interpreter(model_content=model, experimental_preserve_all_tensors=True)
    interpreter.allocate_tensors()
    (tensor,) = (t for t in interpreter.get_tensor_details() if t["name"] == "tower0/network/layer28/reduce_mean")
    assert tensor["quantization"] == (yamnet.SCALE, yamnet.ZERO_POINT)
    expected, scores, padded = [], [], np.pad(SAMPLES, 7800)
    for centre in range(4000, len(SAMPLES), 8000):
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], padded[centre : centre + 15_600])
        interpreter.invoke()
        expected.append(interpreter.get_tensor(tensor["index"]).ravel())
        scores.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).ravel())

    embeddings = yamnet.embed_waveform(model, SAMPLES)

    assert (embeddings.dtype, embeddings.shape) == (np.int8, (36, 1024))
    assert np.abs(embeddings.astype(int) - expected).mean() < 0.1
    layer, names = yamnet.parse_class_layer(model), yamnet.parse_class_names(model)
    log_odds = yamnet.dequantise(np.array(expected)) @ layer.weights.T + layer.biases
    # The graph rounds its log-odds to steps of 0.35, which is up to 0.044 of a probability.
    np.testing.assert_allclose(np.exp(-np.logaddexp(0, -log_odds)), scores, atol=0.05)
    assert (len(names), names[log_odds[2].argmax()], names[log_odds[14].argmax()]) == (521, "Sine wave", "Silence")


def test_prepare_encoder_downloads_once_and_copies_to_each_workspace(model_file, mirror, tmp_path):
    first, second = (Workspace.open(tmp_path / name, create=True) for name in "ab")
    shutil.copy(model_file, mirror)
    reference = prepare_encoder(first, "yamnet")
    (mirror / "yamnet.tflite").unlink()
    assert prepare_encoder(second, "yamnet").model_file.read() == reference.model_file.read() == model_file.read_bytes()

    shutil.rmtree(tmp_path / "cache")
    for setting in ("yamnet", str(model_file), str(tmp_path / "gone.tflite")):
        assert prepare_encoder(first, setting) == reference
    reference.model_file.write(b"damaged")
    assert prepare_encoder(first, str(model_file)).model_file.read() == model_file.read_bytes()


@pytest.mark.parametrize("response_body", [None, b"a login page"])
def test_prepare_encoder_gives_hint_and_stores_nothing_when_download_fails(response_body, mirror, tmp_path):
    if response_body:
        (mirror / "yamnet.tflite").write_bytes(response_body)
    with pytest.raises(UserError, match=r"could not be downloaded.*Get the file from https.*--encoder FILE\.tflite"):
        prepare_encoder(Workspace.open(tmp_path / "ws", create=True), "yamnet")
    assert [path.name for path in (tmp_path / "ws").iterdir()] == ["workspace.json"]
    assert not list((tmp_path / "cache").iterdir())


def test_prepare_encoder_rejects_missing_or_wrong_file(tmp_path):
    (tmp_path / "other.tflite").write_bytes(b"TFL3")
    for name, message in (("absent.tflite", "cannot be read"), ("other.tflite", "is not the YAMNet file")):
        with pytest.raises(UserError, match=message):
            prepare_encoder(Workspace.open(tmp_path / "ws", create=True), str(tmp_path / name))


def test_encoder_setting_prefers_name_to_directory_and_resolves_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "yamnet").mkdir()
    assert FeatureSettings(encoder="YAMNet").encoder == FeatureSettings(encoder="yamnet").encoder == "yamnet"
    assert FeatureSettings(encoder="yamnet/1.tflite").encoder == str(tmp_path / "yamnet" / "1.tflite")
