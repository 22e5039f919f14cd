import pytest
from support import make_sine_wave, write_wav

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.decoding.client import decoder_process
from medspark.decoding.files import decode_files
from medspark.features.encoders import EncoderReference, yamnet
from medspark.features.settings import FeatureSettings
from medspark.inputs.settings import IndexSettings


@pytest.mark.parametrize(
    ("statement", "cause"),
    [("raise ImportError('no libfoo.so')", "ImportError: no libfoo.so"), ("import os; os._exit(7)", "exit code 7")],
)
def test_encoder_load_failure_is_raised_once_with_its_cause(tmp_path, monkeypatch, statement, cause):
    attempts_file = tmp_path / "attempts"
    (tmp_path / "ai_edge_litert.py").write_text(
        f"print('x', file=open({str(attempts_file)!r}, 'a'), flush=True)\n{statement}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    files = [write_wav(tmp_path / f"{name}.wav", make_sine_wave()) for name in "ab"]
    encoder = EncoderReference(
        name="yamnet", fingerprint=yamnet.SHA256, model_file=Location.parse(tmp_path / "model.tflite")
    )
    decoder_process.close()
    try:
        with pytest.raises(UserError, match=f"The encoder yamnet cannot be loaded.*{cause}"):
            list(decode_files(files, FeatureSettings(), encoder, IndexSettings()))
    finally:
        decoder_process.close()
    assert attempts_file.read_text() == "x\n"
