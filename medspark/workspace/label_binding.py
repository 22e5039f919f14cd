"""Bind labels to the audio in a workspace's index, so that later runs never match them by name again."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from medspark.core.location import Location
from medspark.inputs.labels.label import Label, VideoReference, normalise_name
from medspark.inputs.labels.matching import Row, match_labels_to_videos
from medspark.workspace.reviews import ResolvedVerdict, ReviewStore
from medspark.workspace.video_references import UNKNOWN_SIGNATURE, create_signature, get_resolver
from medspark.workspace.workspace import Workspace


def bind_labels(workspace: Workspace, labels: Sequence[Label]) -> list[Label]:
    """Return the labels, each with a `binding` and a `reference`. Labels that are already bound are unchanged."""
    return bind_by_name(workspace, resolve_review_labels(workspace, labels), iter_index_rows(workspace))


def iter_index_rows(workspace: Workspace) -> Iterator[Row]:
    for batch in workspace.index.scan_columns(["id", "uri", "revision"]):
        yield from batch.to_pylist()


def bind_by_name(workspace: Workspace, labels: Sequence[Label], candidates: Iterable[Row]) -> list[Label]:
    """Bind each label that has no `binding` to the row of `candidates` that matches its path or id.

    A label that matches a candidate which is not in the index becomes inactive.
    """
    if all(label.binding for label in labels):
        return list(labels)
    matched_rows, resolver = match_labels_to_videos(labels, candidates), get_resolver(workspace.index)
    videos = resolver.find_videos("id", {row["id"] for row in matched_rows if row})
    references = {video.id: resolver.create_reference(video) for video in videos}

    def bind_label(label: Label, row: Row | None) -> Label:
        if label.binding:
            return label
        if row is None:
            uri = Location.parse(label.path, base=label.base_directory).uri if label.path else ""
            return replace(label, binding="unmatched", reference=VideoReference(label.path or label.id, uri))
        if row["id"] in references:
            return replace(label, binding="bound", reference=references[row["id"]])
        return replace(
            label, binding="inactive", reference=VideoReference(row["id"], row["uri"], "", UNKNOWN_SIGNATURE)
        )

    return list(map(bind_label, labels, matched_rows, strict=True))


def refresh_label_bindings(workspace: Workspace, labels: Sequence[Label]) -> list[Label]:
    """Resolve the references of stored labels against the current index.

    A label is rebound to another id only if that video has no labels of another origin: two copies of a recording may
    be in different splits, and one video cannot.
    """
    resolver = get_resolver(workspace.index)
    videos = resolver.resolve_references(label.reference for label in labels if label.reference)
    original_ids = {video.id: video.id for reference, video in videos.items() if video and video.id == reference.id}
    updated_references = {}
    for reference, video in sorted(videos.items(), key=lambda item: item[0]):
        if video and original_ids.setdefault(video.id, reference.id) == reference.id:
            updated_references[reference] = resolver.update_reference(reference, video)
    return [
        replace(label, binding="bound", reference=updated_references[label.reference])
        if label.reference in updated_references
        else replace(label, binding="inactive")
        for label in labels
    ]


def get_review_key(label: Label, reviews_directory: Location) -> str:
    """Return the key of the review that a verdict was read from, or "" if its file is not in `reviews_directory`."""
    file_name = label.source_position.rpartition(", line ")[0].rpartition("/")[2]
    is_review = label.is_verdict and label.base_directory == reviews_directory and file_name.endswith(".csv")
    return file_name.removesuffix(".csv") if is_review else ""


def resolve_review_labels(workspace: Workspace, labels: Sequence[Label]) -> list[Label]:
    """Replace the rows that were read from files in the workspace's `reviews/` with those files' resolved verdicts."""
    store = ReviewStore(workspace)
    directory = store.directory.resolve_symlinks()
    keys = ["" if label.binding else get_review_key(label, directory) for label in labels]
    if not any(keys):
        return list(labels)
    # A user's own table in that directory may have headers that only `read_labels` can parse.
    reviews = {key: review for key, review in store.load_reviews().items() if review.query or not review.error}
    source_indices = {key: label.source_index for label, key in zip(labels, keys, strict=True) if key in reviews}
    for key in source_indices:
        reviews[key].check_readable()
    rows = store.resolve_verdicts(review for key, review in reviews.items() if key in source_indices)
    source_index_by_event: dict[str, int] = {}
    for row in rows:
        event = normalise_name(row.verdict.event)
        source_index_by_event[event] = max(source_index_by_event.get(event, 0), source_indices[row.review_key])
    other_labels = [label for label, key in zip(labels, keys, strict=True) if key not in source_indices]
    spelling_by_event = {normalise_name(label.event): label.event for label in labels}
    verdicts = [
        replace(
            create_label(store, row),
            source_index=source_index_by_event[event],
            event=spelling_by_event.get(event, row.verdict.event),
        )
        for row in rows
        if (event := normalise_name(row.verdict.event))
    ]
    return assign_layers([*other_labels, *verdicts])


def create_label(store: ReviewStore, row: ResolvedVerdict) -> Label:
    """Convert a resolved verdict to a label, which is inactive if its audio is not in the index."""
    verdict, reference = row.verdict, row.verdict.reference
    if row.video:
        reference = VideoReference(row.video.id, row.video.uri, row.video.revision, create_signature(row.video))
    return Label(
        source_position=f"{store.get_file(row.review_key)}, line {row.row_index + 2}",
        path=reference.uri,
        id=reference.id,
        event=verdict.event,
        start_s=verdict.start_s,
        end_s=verdict.end_s,
        relation="is" if verdict.answer == "yes" else "is not",
        is_verdict=True,
        binding="bound" if row.video else "inactive",
        reference=reference,
        review_key=row.review_key,
    )


def assign_layers(labels: Sequence[Label]) -> list[Label]:
    """Sort the labels by `source_index` and renumber it. Each review verdict gets its own, so the later one wins."""
    ordered = enumerate(sorted(labels, key=lambda label: label.source_index))
    label_groups = groupby(ordered, lambda item: (item[1].source_index, item[0] if item[1].review_key else -1))
    return [
        replace(label, source_index=source_index)
        for source_index, (_, items) in enumerate(label_groups)
        for _, label in items
    ]
