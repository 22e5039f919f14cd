"""`save-model` and `load_model`: store a model in one self-contained file, and score media files with it.

The file is a zip archive of `model.json`, a safetensors file in `fits/` for each detector, and any encoder's files in
`encoder/`. It contains no executable code, and the archive's checksums detect corruption.
"""

import io
import json
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Unpack

import pyarrow as pa
from numba.core.errors import TypingError
from pydantic import ValidationError

import medspark
from medspark.config import Options, load_settings
from medspark.core.errors import DamagedFileError, UserError
from medspark.core.location import Location, PathLike
from medspark.core.records import dump_record
from medspark.core.results import SaveModelResult
from medspark.decoding.client import export_encoder_files, warm_up_worker
from medspark.decoding.files import DecodedFile, FilePaths
from medspark.features.encoders import EncoderReference, resolve_spec
from medspark.inputs.settings import IndexSettings
from medspark.scoring.file_scorer import FileScorer
from medspark.scoring.fused_model import Prediction
from medspark.scoring.model_record import ModelFileRecord, RecordHeader
from medspark.spark.devices import get_task_gpu_index
from medspark.workspace import models
from medspark.workspace.workspace import Workspace

FORMAT = 2
"""Format 2 added each event's scale, prior and forecast."""

_RECORD_FILE_NAME = "model.json"
_MAX_UNPACKED_BYTES = 8 << 30  # The largest Whisper encoder takes 2.6 GB.
_MAX_RECORD_BYTES = 4 << 20  # Enough for about 8,000 events.
_MAX_COMPRESSION_RATIO = 8  # `save_model` does not compress, and weights compress by less than this.
_ZIP_SIGNATURE = b"PK\x03\x04"
_MALFORMED_INPUT_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    DamagedFileError,
    ArithmeticError,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    TypingError,
    ValueError,
)


def save_model(
    workspace: PathLike, out: PathLike, *, model: str | None = None, **options: Unpack[Options]
) -> SaveModelResult:
    """Write a model to the file `out`, for `load_model`. `model` is its id, and defaults to the current model."""
    settings = load_settings(options)
    active_workspace, output_file = Workspace.open(workspace, settings.features), Location.parse(out)
    if output_file.is_directory():
        raise UserError(f"{output_file} is a directory: pass a file name, such as events.medspark.")
    selected_model = (
        models.load_current_model(active_workspace) if model is None else models.load_model(active_workspace, model)
    )
    scorer = FileScorer.from_workspace(active_workspace, selected_model, settings.index)
    members = {f"fits/{name}.safetensors": state for name, state in scorer.fits.items()}
    if encoder := scorer.encoder:
        members |= {f"encoder/{name}": content for name, content in export_encoder_files(encoder).items()}
    record = {
        "format": FORMAT,
        "medspark": medspark.__version__,
        "model": dump_record(selected_model),
        "features": active_workspace.features.model_dump(),
        "encoder_fingerprint": encoder.fingerprint if encoder else None,
    }
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in {_RECORD_FILE_NAME: json.dumps(record, indent=2).encode(), **members}.items():
            archive.writestr(name, data)
    output_file.write(content.getvalue())
    return {
        "out": output_file.uri,
        "model": selected_model.id,
        "events": selected_model.events,
        "bytes": content.tell(),
    }


class SavedModel:
    """A model loaded from a file. It is picklable for executors, and each process unpacks it once."""

    def __init__(self, content: bytes, file_name: str, index_settings: IndexSettings) -> None:
        self._content, self._file_name, self._index_settings = content, file_name, index_settings

    @property
    def _scorer(self) -> FileScorer:
        return _unpack_model(self._content, self._file_name, self._index_settings)[0]

    @property
    def id(self) -> str:
        return self._scorer.model.id

    @property
    def events(self) -> list[str]:
        return list(self._scorer.model.events)

    def detect(
        self,
        files: FilePaths,
        *,
        event: str | None = None,
        occurrences: bool = False,
        detected: bool = False,
        min_score: float | None = None,
        detectors: Sequence[str] | None = None,
    ) -> pa.Table:
        """Return one row per file and event, or per occurrence, by descending score. See `medspark.detect`."""
        return self._scorer.detect(
            files, event=event, occurrences=occurrences, detected=detected, min_score=min_score, detectors=detectors
        )


def load_model(file: PathLike, **options: Unpack[Options]) -> SavedModel:
    """Load and validate a file that `save_model` wrote, and start the decoder and any encoder."""
    location, index_settings = Location.parse(file), load_settings(options).index
    if not location.is_file():
        raise UserError(f"The model file {location} does not exist.")
    with _translate_errors(str(location)), location.open() as stream:
        if stream.read(len(_ZIP_SIGNATURE)) != _ZIP_SIGNATURE or location.get_file_info().size > _MAX_UNPACKED_BYTES:
            raise ValueError(f"it is not a zip archive of at most {_MAX_UNPACKED_BYTES >> 30} GB")
    content = location.read()
    warm_up_worker(_unpack_model(content, str(location), index_settings)[0].encoder, get_task_gpu_index())
    return SavedModel(content, str(location), index_settings)


@dataclass(frozen=True, kw_only=True)
class _ModelFromFile(FileScorer):
    """Translates scoring errors: array shapes that contradict the record's settings fail only on the first video."""

    file_name: str

    def predict(self, file: DecodedFile) -> Prediction:
        with _translate_errors(self.file_name):
            return super().predict(file)


@contextmanager
def _translate_errors(file_name: str) -> Iterator[None]:
    """Convert the errors that a malformed model file causes to a `UserError` that names the file."""
    try:
        yield
    except _MALFORMED_INPUT_ERRORS as error:
        reason = str(error).partition("\n")[0]
        if isinstance(error, ValidationError):
            first_error = error.errors(include_input=False)[0]
            reason = f"{'.'.join(map(str, first_error['loc'])) or _RECORD_FILE_NAME}: {first_error['msg']}"
        raise UserError(
            f"{file_name} is damaged, or was not written by `medspark save-model` ({reason[:200]})."
        ) from error


@lru_cache(maxsize=4)
def _unpack_model(
    content: bytes, file_name: str, index_settings: IndexSettings
) -> tuple[FileScorer, tempfile.TemporaryDirectory[str]]:
    """Return the scorer, and the directory of its encoder's files, which is deleted when it is garbage collected."""
    with _translate_errors(file_name), zipfile.ZipFile(io.BytesIO(content)) as archive:
        _check_member_sizes(archive, len(content))
        record_json = _read_member(archive, _RECORD_FILE_NAME)
        if (header := RecordHeader.model_validate_json(record_json)).format > FORMAT:
            raise UserError(f"{file_name} was saved by a newer medspark ({header.medspark}): upgrade to load it.")
        record = ModelFileRecord.model_validate_json(record_json)
        directory = tempfile.TemporaryDirectory(prefix="medspark-")
        model = record.model
        if model.encoder:
            archive.getinfo(f"encoder/{resolve_spec(model.encoder).file_name}")
            members = [member for member in archive.namelist() if re.fullmatch(r"encoder/\w[\w.-]{0,99}", member)]
            archive.extractall(directory.name, members)
        scorer = _ModelFromFile(
            file_name=file_name,
            model=model,
            fits={detector: _read_member(archive, f"fits/{detector}.safetensors") for detector in model.fits},
            features=record.features,
            encoder=_build_encoder_reference(model, record.encoder_fingerprint or "", Path(directory.name, "encoder")),
            index_settings=index_settings,
        )
        for detector, fitted in scorer.fused_model.detectors.items():
            output_count = max(model.output_indices or [0]) + 1
            if (
                fitted.learned_mask.ndim != 1
                or fitted.event_count != len(model.events)
                or len(fitted.learned_mask) < output_count
            ):
                raise ValueError(f"the fit of {detector} is not for {len(model.events)} events")
    return scorer, directory


def _check_member_sizes(archive: zipfile.ZipFile, archive_bytes: int) -> None:
    """Bound the memory and the disk space that unpacking takes by a multiple of `archive_bytes`."""
    members = archive.infolist()
    # zipfile does not limit how much one read of a bzip2 or LZMA member decompresses.
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise ValueError("a member is neither stored nor deflated")
    max_bytes = min(_MAX_COMPRESSION_RATIO * archive_bytes + _MAX_RECORD_BYTES, _MAX_UNPACKED_BYTES)
    if (unpacked_bytes := sum(member.file_size for member in members)) > max_bytes:
        raise ValueError(f"it unpacks to {unpacked_bytes:,} bytes, and the limit for its size is {max_bytes:,}")
    if archive.getinfo(_RECORD_FILE_NAME).file_size > _MAX_RECORD_BYTES:
        raise ValueError(f"{_RECORD_FILE_NAME} is larger than {_MAX_RECORD_BYTES:,} bytes")


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Read at most the declared size. `ZipFile.read` would inflate up to 1 GB before it truncates the result."""
    with archive.open(name) as member:
        return member.read(archive.getinfo(name).file_size)


def _build_encoder_reference(
    model: models.ModelRecord, fingerprint: str, encoder_directory: Path
) -> EncoderReference | None:
    if not model.encoder:
        return None
    spec = resolve_spec(model.encoder)
    if spec.is_single_file:
        return EncoderReference(
            name=spec.name, fingerprint=fingerprint, model_file=Location.parse(encoder_directory / spec.file_name)
        )
    return EncoderReference(name=str(encoder_directory), fingerprint=fingerprint, model_file=None)
