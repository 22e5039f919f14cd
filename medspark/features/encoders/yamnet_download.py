"""Obtain and verify YAMNet's model file, from a path or by a download that is cached per user."""

import hashlib
import os
from pathlib import Path

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.features.encoders import yamnet

GOOGLE_URL = (
    "https://storage.googleapis.com/download.tensorflow.org/models/tflite/task_library/audio_classification/"
    "android/lite-model_yamnet_classification_tflite_1.tflite"
)
_DOWNLOAD_HINT = (
    f"Get the file from {GOOGLE_URL}, or from Kaggle Models (google/yamnet, classification-tflite, version 1), "
    "and give its path: `medspark index SOURCE -w WORKSPACE --encoder FILE.tflite`."
)


def download_model() -> bytes:
    """Return the model from the user's cache, downloading it if it is absent. `MEDSPARK_YAMNET_URL` sets a mirror."""
    import pooch

    url = os.environ.get("MEDSPARK_YAMNET_URL") or GOOGLE_URL
    try:
        path = pooch.retrieve(url, f"sha256:{yamnet.SHA256}", fname="yamnet.tflite", path=pooch.os_cache("medspark"))
    except OSError as error:  # The exceptions of `requests` are OSErrors too.
        cause = error.strerror or type(error).__name__
        raise UserError(f"YAMNet could not be downloaded from {url} ({cause}). {_DOWNLOAD_HINT}") from None
    except ValueError as error:
        raise UserError(
            f"YAMNet could not be downloaded from {url}: {str(error).rstrip('.')}. {_DOWNLOAD_HINT}"
        ) from None
    return Path(path).read_bytes()


def read_model(file: Location) -> bytes:
    """Return the content of `file`. Raise a UserError if it is unreadable or its SHA-256 is not `yamnet.SHA256`."""
    try:
        model = file.read()
    except OSError as error:
        raise UserError(f"YAMNet cannot be read from {file} ({error.strerror or error}). {_DOWNLOAD_HINT}") from None
    if hashlib.sha256(model).hexdigest() != yamnet.SHA256:
        raise UserError(f"{file} is not the YAMNet file that medspark reads, or it is damaged. {_DOWNLOAD_HINT}")
    return model


def install_model(source: Location | None, destination: Location) -> None:
    """Copy `source`, or download the model if it is None, unless `destination` is already valid.

    A `source` that exists is always verified. It may be absent once `destination` is valid.
    """
    if not _is_valid_model(destination):
        destination.write(read_model(source) if source else download_model())
    elif source and source.is_file():
        read_model(source)


def _is_valid_model(file: Location) -> bool:
    try:
        read_model(file)
    except UserError:
        return False
    return True
