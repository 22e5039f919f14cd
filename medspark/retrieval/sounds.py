"""Look up the class names of the encoder's class head, and list them with `sounds`."""

import difflib
from collections.abc import Sequence
from typing import Unpack

import numpy as np
import pyarrow as pa

from medspark.config import Options, load_settings
from medspark.core.arrays import Array
from medspark.core.errors import UserError
from medspark.core.location import PathLike
from medspark.features.encoders import ENCODER_SPECS
from medspark.features.encoders.spec import ClassHead
from medspark.features.moments.classes import CLASS_COUNT, dequantise_log_odds
from medspark.inputs.labels.label import normalise_name
from medspark.retrieval.moment_index import flatten_binary_column, map_files_in_threads, open_moments
from medspark.retrieval.rankers import SOUND_THRESHOLD, compute_log_odds
from medspark.workspace.embeddings import get_class_head, get_model_file
from medspark.workspace.moments_table import load_record
from medspark.workspace.table import DataFile
from medspark.workspace.workspace import Workspace

_MAX_SUGGESTIONS = 5


def sounds(workspace: PathLike, **options: Unpack[Options]) -> pa.Table:
    """Return a row per class, most frequent first.

    The columns are `sound` (the name), `videos` (the number of videos in which it is detected) and `share` (that number
    as a fraction of the videos with audio).
    """
    workspace_handle = Workspace.open(workspace, load_settings(options).features)
    names = require_class_head(workspace_handle, get_moments_encoder(workspace_handle)).read_class_names()
    moments = open_moments(workspace_handle)
    min_quantised_score = np.searchsorted(dequantise_log_odds(np.arange(256)), compute_log_odds(SOUND_THRESHOLD))

    def count_detections(file: DataFile) -> Array:
        column = moments.table.read_columns(file, ["class_peaks"])[0].combine_chunks()
        return np.count_nonzero(
            flatten_binary_column(column, np.uint8)[0].reshape(-1, CLASS_COUNT) >= np.uint8(min_quantised_score), axis=0
        )

    video_counts = sum(map_files_in_threads(moments.table, moments.files, count_detections), np.zeros(CLASS_COUNT, int))
    fractions = video_counts / max(sum(file.row_count for file in moments.files), 1)
    rows = pa.table({"sound": names, "videos": video_counts, "share": fractions})
    return rows.sort_by([("videos", "descending"), ("sound", "ascending")])


def list_sound_names(workspace_path: PathLike) -> list[str]:
    """Return the class names that `sound` accepts, or an empty list if the encoder has no class head."""
    workspace = Workspace.open(workspace_path)
    class_head = get_class_head(workspace, get_moments_encoder(workspace))
    return list(class_head.read_class_names()) if class_head else []


def get_moments_encoder(workspace: Workspace) -> str | None:
    """Return the name of the encoder that the current moment index was built with, if any."""
    record = load_record(workspace, "current")
    return record.encoder if record else None


def find_class_encoder(workspace: Workspace) -> str | None:
    """Return the name of an encoder with a class head whose model the workspace stores, current or not."""
    for spec in ENCODER_SPECS:
        if spec.class_head and (model_file := get_model_file(workspace, spec)) and model_file.is_file():
            return spec.name
    return None


def require_class_head(workspace: Workspace, encoder: str | None) -> ClassHead:
    """Return the class head of `encoder`, or raise UserError if there is none."""
    if class_head := get_class_head(workspace, encoder):
        return class_head
    raise UserError(
        "Sounds have names only with YAMNet as the encoder: "
        f"run `medspark index SOURCE -w {workspace.root} --encoder yamnet` first."
    )


def find_classes(requested_names: str | Sequence[str], names: Sequence[str]) -> dict[int, str]:
    """Return the full name of each requested class, by its index in `names`.

    Case is ignored, and any synonym in a name such as "Baby cry, infant cry" matches. An unknown name raises
    `UserError` with suggestions.
    """
    indices_by_name = {
        normalise_name(synonym): class_index for class_index, name in enumerate(names) for synonym in name.split(", ")
    }
    indices_by_name |= {normalise_name(name): class_index for class_index, name in enumerate(names)}
    class_indices = []
    for text in [requested_names] if isinstance(requested_names, str) else requested_names:
        if (normalised_name := normalise_name(text.replace("_", " "))) not in indices_by_name:
            nearest = "; ".join(
                dict.fromkeys(
                    names[indices_by_name[similar_name]]
                    for similar_name in _find_similar_names(normalised_name, list(indices_by_name))
                )
            )
            raise UserError(
                f"YAMNet has no sound {text!r}. The nearest are: {nearest}. `medspark sounds` lists them all."
            )
        class_indices.append(indices_by_name[normalised_name])
    return {class_index: names[class_index] for class_index in class_indices}


def _find_similar_names(text: str, candidate_names: list[str]) -> list[str]:
    """Return suggestions for `text`: first close spellings, then names that share a word prefix with it."""
    by_spelling = difflib.get_close_matches(text, candidate_names, n=len(candidate_names), cutoff=0)
    prefixes = {word[:4] for word in text.split()}
    by_word = [name for name in by_spelling if not prefixes.isdisjoint(word[:4] for word in name.split())]
    nearest = [*difflib.get_close_matches(text, candidate_names, cutoff=0.75), *by_word] or by_spelling
    return list(dict.fromkeys(nearest))[:_MAX_SUGGESTIONS]
