"""The spec of Whisper and AST checkpoints, which are selected by a Hugging Face name or a directory."""

import os
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Self

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.features.encoders.spec import Encoder, EncoderSpec


@dataclass(frozen=True, kw_only=True)
class HuggingFaceSpec(EncoderSpec):
    def match_setting(self, setting: str) -> Self:
        """Match every `setting`, because the model type is known only after the checkpoint is read."""
        return replace(self, name=setting)

    def normalize_setting(self, setting: str) -> str:
        path = os.path.expanduser(setting)
        return os.path.realpath(path) if os.path.isdir(path) or path.startswith((".", "/")) else setting

    def load_encoder(self, device: int, model_file: Location | None = None) -> Encoder:
        if not find_spec("transformers"):
            raise UserError(
                f"The encoder {self.name} needs the extra: run `pip install '.[encoders]'` in medspark's directory."
            )
        from medspark.features.encoders.hugging_face_network import HuggingFaceEncoder

        return HuggingFaceEncoder(self, device)

    def export_files(self, model_file: Location | None) -> dict[str, bytes]:
        from medspark.features.encoders.hugging_face_network import export_checkpoint

        return export_checkpoint(self)


SPEC = HuggingFaceSpec(name="", output_widths={"embeddings": None}, file_name="config.json")
