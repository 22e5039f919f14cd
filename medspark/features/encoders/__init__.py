"""Pretrained encoders, which compute one embedding per segment. A framework is imported only to load an encoder."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.features.encoders import hugging_face, yamnet
from medspark.features.encoders.spec import Encoder, EncoderSpec

ENCODER_SPECS: tuple[EncoderSpec, ...] = (
    yamnet.SPEC,
    hugging_face.SPEC,  # It matches every setting, so it must be last.
)


def resolve_spec(setting: str) -> EncoderSpec:
    """Return the spec for a `features.encoder` value, or for the name that a workspace or a model recorded."""
    return next(match for spec in ENCODER_SPECS if (match := spec.match_setting(setting)))


class EncoderReference(NamedTuple):
    """Identifies the encoder that produced a workspace's embeddings, so that any process can load it."""

    name: str
    fingerprint: str
    model_file: Location | None
    """The stored copy of the model, if `spec.is_single_file` is set."""

    @property
    def spec(self) -> EncoderSpec:
        return resolve_spec(self.name)


@contextmanager
def translate_load_errors(name: str) -> Iterator[None]:
    """Raise any error of the encoder's framework as a one-line UserError that gives the cause."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise UserError(f"The encoder {name} cannot be loaded ({cause}).") from error


@lru_cache(maxsize=1)
def load_encoder(name: str, gpu_index: int, model_file: Location | None = None) -> Encoder:
    """Return the result of `EncoderSpec.load_encoder`, cached per process. Any failure is raised as a UserError."""
    with translate_load_errors(name):
        return resolve_spec(name).load_encoder(gpu_index, model_file)
