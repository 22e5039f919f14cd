"""The labels that each model was trained with, stored so that `train --add` can extend them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.inputs.labels.label import Label, VideoReference
from medspark.workspace.label_binding import bind_by_name, bind_labels, get_review_key, iter_index_rows
from medspark.workspace.models import ModelRecord, load_labelled
from medspark.workspace.video_references import UNKNOWN_SIGNATURE, get_resolver
from medspark.workspace.workspace import Workspace

_REFERENCE_COLUMNS = ("video_id", "video_uri", "video_revision", "audio_signature")
_SCHEMA = pa.schema(
    {
        **dict.fromkeys(
            ("where", "path", "id", "event", "split", "fold", "group", "relation", "review_key"), pa.string()
        ),
        **dict.fromkeys(("start_s", "end_s"), pa.float64()),
        **dict.fromkeys(("is_verdict", "is_youtube_segment"), pa.bool_()),
        "layer": pa.int64(),
        "folder": pa.string(),
        "other_names": pa.list_(pa.string()),
        **dict.fromkeys((*_REFERENCE_COLUMNS, "trained_id"), pa.string()),
    }
)


class StoredLabel(NamedTuple):
    label: Label
    """Always has a `reference`, which `refresh_label_bindings` resolves."""
    trained_id: str
    """The video's id at training time, as in the model's `LabelledVideoIds`. Empty if the label was not used."""


def get_labels_file(workspace: Workspace, model: ModelRecord) -> Location:
    """Return the location of the model's labels. The file does not exist for a model of medspark 0.1."""
    return workspace.get_directory("models") / f"{model.id}.labels.parquet"


def save_labels(workspace: Workspace, model: ModelRecord, labels: Sequence[Label]) -> None:
    """Store the labels that `model` has just been trained with. Labels that are not bound yet are bound now."""
    write_stored_labels(workspace, model, map(_add_trained_id, bind_labels(workspace, labels)))


def write_stored_labels(workspace: Workspace, model: ModelRecord, stored_labels: Iterable[StoredLabel]) -> None:
    rows = [_dump_label(stored.label) | {"trained_id": stored.trained_id} for stored in stored_labels]
    workspace.record_format()
    with get_labels_file(workspace, model).open_atomic_writer() as file:
        pq.write_table(pa.Table.from_pylist(rows, _SCHEMA), file, compression="zstd")


def read_stored_labels(workspace: Workspace, model: ModelRecord) -> tuple[list[StoredLabel], bool]:
    """Return the model's labels, and whether they were migrated from format 2, in memory only."""
    table = _open_labels_file(workspace, model).read()
    labels = list(map(_parse_label, table.to_pylist()))
    if "trained_id" in table.column_names:
        return list(map(StoredLabel, labels, table["trained_id"].to_pylist(), strict=True)), False
    return _migrate_labels(workspace, model, labels), True


def load_labels(workspace: Workspace, model: ModelRecord) -> list[Label]:
    return [stored.label for stored in read_stored_labels(workspace, model)[0]]


def find_changed_ids(workspace: Workspace, model: ModelRecord) -> dict[str, str | None]:
    """Map each id in the model's `LabelledVideoIds` whose audio moved to its new id, or to None if it was removed."""
    if not get_labels_file(workspace, model).is_file():
        return {}
    file, columns = _open_labels_file(workspace, model), ["trained_id", *_REFERENCE_COLUMNS]
    if "trained_id" not in file.schema_arrow.names:  # `index` migrates the current model before it changes any id.
        return {}
    rows = file.read(columns).group_by(columns).aggregate([]).to_pylist()
    references = {row["trained_id"]: _parse_reference(row) for row in rows if row["trained_id"]}
    videos = get_resolver(workspace.index).resolve_references(references.values())
    current_ids = {trained_id: videos[reference] for trained_id, reference in references.items()}
    return {
        trained_id: video.id if video else None
        for trained_id, video in current_ids.items()
        if not video or video.id != trained_id
    }


def _open_labels_file(workspace: Workspace, model: ModelRecord) -> pq.ParquetFile:
    return pq.ParquetFile(pa.BufferReader(get_labels_file(workspace, model).read()))


def _parse_reference(row: dict[str, Any]) -> VideoReference:
    return VideoReference(*(row[name] for name in _REFERENCE_COLUMNS))


def _dump_label(label: Label) -> dict[str, Any]:
    return {
        "where": label.source_position,
        "path": label.path,
        "id": label.id,
        "event": label.event,
        "split": label.split,
        "fold": label.fold,
        "group": label.group,
        "relation": label.relation,
        "review_key": label.review_key,
        "start_s": label.start_s,
        "end_s": label.end_s,
        "is_verdict": label.is_verdict,
        "is_youtube_segment": label.is_youtube_segment,
        "layer": label.source_index,
        "folder": label.base_directory and label.base_directory.uri,
        "other_names": label.aliases,
        **dict(zip(_REFERENCE_COLUMNS, label.reference or (), strict=True)),
    }


def _parse_label(row: dict[str, Any]) -> Label:
    return Label(
        source_position=row["where"],
        path=row["path"],
        id=row["id"],
        event=row["event"],
        split=row["split"],
        fold=row["fold"],
        group=row["group"],
        relation=row["relation"],
        review_key=row.get("review_key", ""),  # Format 2 has no such column.
        start_s=row["start_s"],
        end_s=row["end_s"],
        is_verdict=row["is_verdict"],
        is_youtube_segment=row["is_youtube_segment"],
        source_index=row["layer"],
        base_directory=row["folder"] and Location.parse(row["folder"]),
        aliases=tuple(row["other_names"]),
        reference=_parse_reference(row) if "video_id" in row else None,
    )


def _add_trained_id(label: Label) -> StoredLabel:
    return StoredLabel(label, label.reference.id if label.reference and label.binding == "bound" else "")


def _migrate_labels(workspace: Workspace, model: ModelRecord, labels: Sequence[Label]) -> list[StoredLabel]:
    """Bind format 2 labels, which have only names, to the videos that the model was trained on.

    Matching only those videos prevents a pruned video's label from binding to another file with the same name. If none
    of them is indexed, the whole collection has moved, and labels other than verdicts are matched again by name.
    """
    labelled_ids = load_labelled(workspace, model)
    trained_ids = set(labelled_ids.for_all).union(*labelled_ids.by_event.values(), *labelled_ids.intervals.values())
    resolver = get_resolver(workspace.index)
    indexed_videos = {
        video.id: video for video in resolver.find_videos("id", trained_ids | {label.id for label in labels})
    }
    review_keys = {info.base_name.removesuffix(".csv") for info in workspace.get_directory("reviews").list_directory()}

    def bind_verdict(label: Label) -> Label:
        if not (label.is_verdict and label.id and "://" in label.path):
            return label
        if label.base_directory and label.base_directory.name == "reviews":  # The workspace may have moved.
            key = get_review_key(label, label.base_directory)
            label = replace(label, review_key=key if key in review_keys else "")
        if label.id in indexed_videos:
            return replace(label, binding="bound", reference=resolver.create_reference(indexed_videos[label.id]))
        return replace(label, binding="inactive", reference=VideoReference(label.id, label.path, "", UNKNOWN_SIGNATURE))

    labels = list(map(bind_verdict, labels))
    trained_rows = [
        indexed_videos[video_id]._asdict() if video_id in indexed_videos else {"id": video_id, "uri": video_id}
        for video_id in sorted(trained_ids)
    ]
    candidates = iter_index_rows(workspace) if trained_ids.isdisjoint(indexed_videos) else trained_rows
    try:
        labels = bind_by_name(workspace, labels, candidates)
    except UserError:  # A name now matches several videos.
        labels = bind_by_name(workspace, labels, [])
    if not trained_ids <= indexed_videos.keys():  # An unmatched label may belong to a video that is no longer indexed.
        labels = [
            replace(label, reference=label.reference._replace(signature=UNKNOWN_SIGNATURE))
            if label.binding == "unmatched" and label.reference
            else label
            for label in labels
        ]
    return list(map(_add_trained_id, labels))
