"""Run the functions of `worker` in a worker process, so that a crash or a timeout fails only one file."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Concatenate

from medspark.audio.types import DecodeResult, ExcerptRange, Preview
from medspark.core.arrays import Array
from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.decoding import worker
from medspark.decoding.types import ExtractedFeatures
from medspark.decoding.worker_process import ExitKind, WorkerDiedError, WorkerProcess
from medspark.features.context.projection import Projection
from medspark.features.encoders import EncoderReference
from medspark.features.layout import Features
from medspark.features.moments.vectors import ClipFeatures
from medspark.features.settings import FeatureSettings
from medspark.inputs.settings import IndexSettings

decoder_process = WorkerProcess(worker.initialize_worker)


def decode_in_worker(
    location: Location, feature_settings: FeatureSettings, index_settings: IndexSettings
) -> DecodeResult[Features]:
    """Decode the file and extract its features."""
    return _call_in_worker(worker.extract_file_features, index_settings, location, feature_settings)


def decode_and_embed_in_worker(
    location: Location,
    feature_settings: FeatureSettings,
    encoder: EncoderReference | None,
    gpu: int,
    index_settings: IndexSettings,
) -> DecodeResult[ExtractedFeatures]:
    """Decode the file once, and extract its features and, if `encoder` is set, its embeddings.

    If the worker crashes while `encoder` is in use, the result has only features and an `encoder_failure`.

    Args:
        gpu: The index of the GPU that runs `encoder`, if there is one.
        index_settings: Provides the duration limit and the stall timeout.
    """
    crash_reason = None
    if encoder is not None:
        warm_up_worker(encoder, gpu)
        try:
            return _call_with_retry(worker.decode_and_embed, index_settings, location, feature_settings, encoder, gpu)
        except WorkerDiedError as error:
            failure = _create_failure(error, index_settings)
            if error.kind is ExitKind.TIMEOUT:
                return failure
            crash_reason = failure.reason  # The encoder may have caused it, so the file is decoded again without it.
    decode_result: DecodeResult[Any] = decode_in_worker(location, feature_settings, index_settings)
    return replace(
        decode_result,
        result=decode_result.result and ExtractedFeatures(features=decode_result.result, encoder_failure=crash_reason),
    )


def embed_in_worker(
    location: Location, encoder: EncoderReference, gpu: int, index_settings: IndexSettings
) -> DecodeResult[Array]:
    """Decode the file and compute its embeddings, on the GPU with index `gpu` if there is one."""
    warm_up_worker(encoder, gpu)
    return _call_in_worker(worker.embed_file, index_settings, location, encoder, gpu)


def describe_clip_in_worker(
    location: Location,
    span: tuple[float, float],
    feature_settings: FeatureSettings,
    encoder: EncoderReference | None,
    projection: Projection,
    index_settings: IndexSettings,
) -> DecodeResult[ClipFeatures]:
    """Compute the features of the (start_s, end_s) `span` of the file, with the moment index's `projection`."""
    warm_up_worker(encoder, 0)
    return _call_in_worker(
        worker.describe_file_clip, index_settings, location, span, feature_settings, encoder, projection
    )


def encode_excerpt_in_worker(
    location: Location, excerpt_range: ExcerptRange, index_settings: IndexSettings
) -> DecodeResult[bytes]:
    """Decode `excerpt_range` of the file and encode it as MP3."""
    return _call_in_worker(worker.encode_excerpt, index_settings, location, excerpt_range)


def build_preview_in_worker(
    location: Location, excerpt_range: ExcerptRange, index_settings: IndexSettings
) -> DecodeResult[Preview]:
    """Decode `excerpt_range` of the file, and return it as a WAV file and a spectrogram."""
    return _call_in_worker(worker.build_excerpt_preview, index_settings, location, excerpt_range)


def save_clips_in_worker(
    location: Location, spans: Sequence[tuple[float, float]], targets: Sequence[Location], index_settings: IndexSettings
) -> DecodeResult[set[int]]:
    """Write each (start_s, end_s) span to its target as WAV. The result is the indices of the spans written."""
    return _call_in_worker(worker.save_clips, index_settings, location, spans, targets)


def warm_up_worker(encoder: EncoderReference | None, gpu: int) -> None:
    """Start the worker process and load `encoder` in it, so that the next file waits for neither.

    Raises UserError if the encoder cannot be loaded, so that the failure is not attributed to a file.
    """
    _call_loader(encoder.name if encoder else "", worker.warm_up_encoder, encoder, gpu)


def export_encoder_files(encoder: EncoderReference) -> dict[str, bytes]:
    """Return the contents of the files that `encoder` can be loaded from, by file name."""
    if encoder.spec.is_single_file:  # Copying the file needs no inference runtime.
        return encoder.spec.export_files(encoder.model_file)
    try:
        return _call_loader(encoder.name, worker.export_encoder_files, encoder)
    finally:
        decoder_process.close()


def compute_encoder_fingerprint(encoder: str, model_file: Location | None = None) -> str:
    """Load the encoder in the worker process and return the hash of its weights."""
    try:
        return _call_loader(encoder, worker.compute_fingerprint, encoder, model_file)
    finally:
        decoder_process.close()  # The driver no longer needs the model.


def _call_loader[**P, T](encoder_name: str, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a `function` that loads an encoder, and raise UserError if the worker terminates."""
    try:
        return decoder_process.call_function(function, *args, **kwargs)
    except WorkerDiedError as error:
        raise UserError(f"The encoder {encoder_name} cannot be loaded: its process terminated ({error}).") from None


def _call_in_worker[**P, T](
    function: Callable[Concatenate[IndexSettings, P], DecodeResult[T]],
    index_settings: IndexSettings,
    *args: P.args,
    **kwargs: P.kwargs,
) -> DecodeResult[T]:
    """Run a `function` that reads one file, and return a failed result if the worker terminates."""
    try:
        return _call_with_retry(function, index_settings, *args, **kwargs)
    except WorkerDiedError as error:
        return _create_failure(error, index_settings)


def _call_with_retry[**P, T](function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Retry once if another process killed the worker, because the file may not be the cause."""
    try:
        return decoder_process.call_function(function, *args, **kwargs)
    except WorkerDiedError as error:
        if error.kind is not ExitKind.KILLED:
            raise
        return decoder_process.call_function(function, *args, **kwargs)


def _create_failure(error: WorkerDiedError, index_settings: IndexSettings) -> DecodeResult[Any]:
    if error.kind is ExitKind.TIMEOUT:
        return DecodeResult(
            "failed", f"timed out: no sound for {index_settings.stall_s} s (index.stall_s)", is_transient=True
        )
    return DecodeResult("failed", f"the decoder crashed ({error})", is_transient=error.kind is ExitKind.KILLED)
