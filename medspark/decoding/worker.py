"""The functions that run in the worker process. Each decodes one file to features, embeddings or an excerpt.

`client` imports this module to refer to them, so PyAV and the numba kernels are imported only inside functions.
"""

import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np

from medspark.audio.types import DecodeResult, ExcerptRange, Preview
from medspark.core.arrays import Array
from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.decoding.types import ExtractedFeatures
from medspark.features.context.projection import Projection
from medspark.features.encoders import EncoderReference, load_encoder, translate_load_errors
from medspark.features.encoders.embedder import Embedder, embed_blocks
from medspark.features.encoders.spec import Encoder
from medspark.features.layout import Features
from medspark.features.moments.vectors import ClipFeatures
from medspark.features.settings import FeatureSettings
from medspark.inputs.settings import IndexSettings

if TYPE_CHECKING:
    from medspark.audio.seeking import SeekRequest
    from medspark.audio.track import AudioBlock

_ENCODER_FAILED = "the encoder failed"
_CLIP_SAMPLE_RATE = 44_100


def initialize_worker() -> None:
    """Import the decoder and compile or load the kernels, so that neither counts against the first file's timeout."""
    import av

    from medspark.audio import clips, decode, excerpt  # noqa: F401
    from medspark.audio.downmix import to_mono
    from medspark.audio.track import AudioBlock
    from medspark.features.extract import extract_audio_features

    noise = np.random.default_rng(0).standard_normal((2, 44_100), np.float32)
    for channels, layout in ((noise, "stereo"), (noise[:1], "mono")):
        samples, _ = to_mono(av.AudioFrame.from_ndarray(channels, "fltp", layout))
    extract_audio_features([AudioBlock(samples, 44_100)], FeatureSettings())


def extract_file_features(
    index_settings: IndexSettings, location: Location, feature_settings: FeatureSettings
) -> DecodeResult[Features]:
    from medspark.features.extract import extract_audio_features

    return _decode_with_timeout(location, partial(extract_audio_features, settings=feature_settings), index_settings)


def decode_and_embed(
    index_settings: IndexSettings,
    location: Location,
    feature_settings: FeatureSettings,
    reference: EncoderReference,
    gpu: int,
) -> DecodeResult[ExtractedFeatures]:
    return _decode_with_timeout(
        location, partial(_extract_and_embed, feature_settings, _load_verified_encoder(reference, gpu)), index_settings
    )


def embed_file(
    index_settings: IndexSettings, location: Location, reference: EncoderReference, gpu: int
) -> DecodeResult[Array]:
    from medspark.audio.resample import resample_blocks

    encoder, rate = _load_verified_encoder(reference, gpu), reference.spec.sample_rate
    return _decode_with_timeout(
        location, lambda blocks: embed_blocks(encoder, resample_blocks(blocks, rate)), index_settings, _ENCODER_FAILED
    )


def describe_file_clip(
    index_settings: IndexSettings,
    location: Location,
    span: tuple[float, float],
    feature_settings: FeatureSettings,
    reference: EncoderReference | None,
    projection: Projection,
) -> DecodeResult[ClipFeatures]:
    from medspark.features.extract import extract_audio_features
    from medspark.features.moments.clip import compute_clip_features

    encoder = _load_verified_encoder(reference, 0) if reference else None

    def describe_blocks(blocks: Iterable[AudioBlock]) -> ClipFeatures:
        extracted = (
            _extract_and_embed(feature_settings, encoder, blocks)
            if encoder
            else ExtractedFeatures(extract_audio_features(blocks, feature_settings))
        )
        if extracted.encoder_failure:
            raise ValueError(extracted.encoder_failure)
        signal.alarm(index_settings.stall_s)
        return compute_clip_features(
            extracted.features, extracted.embeddings, encoder.spec if encoder else None, span, projection
        )

    return _decode_with_timeout(location, describe_blocks, index_settings)


def compute_fingerprint(name: str, model_file: Location | None) -> str:
    return load_encoder(name, 0, model_file).fingerprint


def encode_excerpt(
    index_settings: IndexSettings, location: Location, excerpt_range: ExcerptRange
) -> DecodeResult[bytes]:
    from medspark.audio.excerpt import encode_mp3

    return _decode_excerpt(location, excerpt_range, encode_mp3, index_settings)


def build_excerpt_preview(
    index_settings: IndexSettings, location: Location, excerpt_range: ExcerptRange
) -> DecodeResult[Preview]:
    from medspark.audio.excerpt import build_preview

    return _decode_excerpt(location, excerpt_range, build_preview, index_settings)


def save_clips(
    index_settings: IndexSettings, location: Location, spans: Sequence[tuple[float, float]], targets: Sequence[Location]
) -> DecodeResult[set[int]]:
    """Write each span to its target as a WAV file. The result is the indices of the spans written."""
    from medspark.audio.clips import cut_clips, encode_wav

    def write_clips(blocks: Iterable[AudioBlock]) -> set[int]:
        saved_indices = set()
        for span_index, samples in cut_clips(blocks, spans, _CLIP_SAMPLE_RATE):
            targets[span_index].write(encode_wav(samples, _CLIP_SAMPLE_RATE))
            saved_indices.add(span_index)
        return saved_indices

    return _decode_with_timeout(location, write_clips, index_settings, "cutting failed")


@lru_cache(maxsize=1)
def warm_up_encoder(reference: EncoderReference | None, gpu: int) -> None:
    """Load the encoder and run it once, since some faults of a runtime or a GPU appear only on the first batch."""
    if reference is not None:
        with translate_load_errors(reference.name):
            embed_blocks(_load_verified_encoder(reference, gpu), [np.zeros(reference.spec.sample_rate, np.float32)])


def export_encoder_files(reference: EncoderReference) -> dict[str, bytes]:
    _load_verified_encoder(reference, 0)
    return reference.spec.export_files(reference.model_file)


def _load_verified_encoder(reference: EncoderReference, gpu: int) -> Encoder:
    """Load the encoder, and raise UserError unless its weights match `reference.fingerprint`."""
    encoder = load_encoder(reference.name, gpu, reference.model_file)
    if encoder.fingerprint != reference.fingerprint:
        raise UserError(
            f"The weights of {reference.name} are not those that this workspace's embeddings came from. "
            "Restore the original weights, or pass the new weights in a directory with a different name."
        )
    return encoder


def _extract_and_embed(settings: FeatureSettings, encoder: Encoder, blocks: Iterable[AudioBlock]) -> ExtractedFeatures:
    """Extract features and embeddings in one pass. After an encoder error, return the features and the reason."""
    from medspark.features.extract import extract_audio_features

    embedder, failure = Embedder(encoder), None

    def run_encoder_step[T](step: Callable[[], T]) -> T | None:
        nonlocal failure
        try:
            return None if failure else step()
        except Exception as error:
            failure = _format_failure_reason(_ENCODER_FAILED, error)
            return None

    def embed_and_forward_chunks(chunks: Iterable[Array]) -> Iterator[Array]:
        for chunk in chunks:
            run_encoder_step(partial(embedder.add_samples, chunk))
            yield chunk

    features = extract_audio_features(blocks, settings, tap_waveform=embed_and_forward_chunks)
    embeddings = run_encoder_step(embedder.finish_embeddings)
    return ExtractedFeatures(features=features, embeddings=embeddings, encoder_failure=failure)


def _format_failure_reason(failure_prefix: str, error: Exception) -> str:
    return f"{failure_prefix} ({type(error).__name__}: {error})"


def _decode_excerpt[T](
    location: Location,
    excerpt_range: ExcerptRange,
    encode: Callable[[Iterable[AudioBlock], float], T],
    index_settings: IndexSettings,
) -> DecodeResult[T]:
    """Decode `excerpt_range` and `encode` it. A silent excerpt also has a result, because any range can be played."""
    from medspark.audio.seeking import SeekRequest

    duration_s = excerpt_range.end_s - excerpt_range.start_s
    seek_request = SeekRequest(target_s=excerpt_range.start_s, duration_s=excerpt_range.duration_s)
    decode_result = _decode_with_timeout(
        location, lambda blocks: encode(blocks, duration_s), index_settings, seek_request=seek_request
    )
    return replace(decode_result, result=encode([], duration_s)) if decode_result.status == "silent" else decode_result


def _decode_with_timeout[T](
    location: Location,
    consume: Callable[[Iterable[AudioBlock]], T],
    index_settings: IndexSettings,
    failure_prefix: str = "decoding failed",
    seek_request: SeekRequest | None = None,
) -> DecodeResult[T]:
    """Call `decode_audio`, and convert any exception to a failed result whose reason starts with `failure_prefix`.

    SIGALRM terminates the process if no block is decoded for `index_settings.stall_s` seconds.
    """
    from medspark.audio.decode import decode_audio

    def reset_timeout_per_block(blocks: Iterable[AudioBlock]) -> Iterator[AudioBlock]:
        for block in blocks:
            signal.alarm(index_settings.stall_s)
            yield block

    signal.alarm(index_settings.stall_s)
    try:
        return decode_audio(
            location,
            lambda blocks: consume(reset_timeout_per_block(blocks)),
            max_hours=index_settings.max_hours,
            seek_request=seek_request,
        )
    except Exception as error:  # An error caused by a malformed file fails only that file.
        return DecodeResult(
            "failed", _format_failure_reason(failure_prefix, error), is_transient=isinstance(error, MemoryError)
        )
