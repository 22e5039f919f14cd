"""Find the videos that `delete-videos` names, in the index or in the records that remain after pruning."""

import html
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from medspark.core.location import Location
from medspark.engine.run import RunContext
from medspark.indexing.derived_tables import list_derived_tables
from medspark.workspace.archive import get_archive_root
from medspark.workspace.model_labels import get_labels_file, load_labels
from medspark.workspace.models import list_models, load_labelled
from medspark.workspace.reviews import ReviewStore
from medspark.workspace.safetensors_io import load_intact_state
from medspark.workspace.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class DeletedVideos:
    uris_by_id: dict[str, str]
    """The URI is empty if the workspace records only the id."""
    former_ids: frozenset[str]
    """Ids that are not indexed now, and whose file had the name of a deleted one, as it does before a move."""
    unmatched_names: list[str]
    """The requested names that the workspace has no record of."""

    @property
    def ids(self) -> set[str]:
        return {*self.uris_by_id, *self.former_ids}

    @property
    def locations(self) -> list[Location]:
        return [Location.parse(uri) for uri in self.uris_by_id.values() if uri]


def list_history_files(workspace: Workspace) -> Iterator[Location]:
    """Yield the Parquet files that `export --since` reads: each table's history, and the dropped models' archives."""
    directories = [table.location / "_history" for table in list_derived_tables(workspace) if table.keeps_history]
    for directory in (*directories, get_archive_root(workspace)):
        for info in directory.list_directory(recursive=True):
            if info.base_name.endswith(".parquet"):
                yield directory.with_path(info.path)


def find_videos(run: RunContext, names: Sequence[str]) -> DeletedVideos:
    """Match each of `names` to an id, or else to a URI or a path. Indexed videos take precedence over pruned ones."""
    workspace = run.workspace
    uris_by_name = {name: _list_uris(name) for name in names}
    live_files = [workspace.index.location / file.name for file in workspace.index.load_snapshot().files]
    other_files = {*(workspace.index.location / file.name for file in workspace.index.list_directory_files())}
    other_files = other_files.union(list_history_files(workspace)).difference(live_files)

    def read_rows(files: Sequence[Location], ids: set[str], file_names: set[str]) -> set[tuple[str, str]]:
        return set().union(*run.cluster.map_items(partial(_read_matching_rows, ids, file_names), files))

    uris_by_id: dict[str, str] = {}
    unmatched_names = list(uris_by_name)
    for files in (live_files, sorted(other_files), None):
        if not unmatched_names:
            break
        uris = {uri for name in unmatched_names for uri in uris_by_name[name]}
        if files is None:
            rows = set(_iter_recorded_videos(workspace, uris))
        else:
            rows = read_rows(files, set(unmatched_names), set(map(_get_file_name, uris)))
        for name in list(unmatched_names):
            matches = [row for row in rows if row[0] == name] or [row for row in rows if row[1] in uris_by_name[name]]
            if matches:
                uris_by_id.update(sorted(matches))  # A known URI sorts after an empty one, and so overrides it.
                unmatched_names.remove(name)

    file_names = {_get_file_name(uri) for uri in uris_by_id.values() if uri}
    earlier_ids = {video_id for video_id, _ in read_rows(sorted(other_files), set(), file_names)}
    indexed_ids = {video_id for video_id, _ in read_rows(live_files, earlier_ids, set())} if earlier_ids else set()
    former_ids = frozenset(earlier_ids - indexed_ids - set(uris_by_id))
    return DeletedVideos(uris_by_id=uris_by_id, former_ids=former_ids, unmatched_names=unmatched_names)


def _iter_recorded_videos(workspace: Workspace, uris: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield (id, uri) from the labels, verdicts and front ends, and those of `uris` that a report or a run names."""
    reviews = ReviewStore(workspace).load_reviews().values()
    references = [verdict.reference for review in reviews for verdict in review.file.verdicts]
    references += [review.source for review in reviews if review.source]
    video_ids: set[str] = set()
    for model in list_models(workspace):
        labelled = load_labelled(workspace, model)
        video_ids.update(labelled.for_all, *labelled.by_event.values(), *labelled.intervals.values())
        if get_labels_file(workspace, model).is_file():
            references += [label.reference for label in load_labels(workspace, model) if label.reference]
    for file in list_files(workspace.get_directory("bases"), ".safetensors"):
        if state := load_intact_state(file):
            video_ids.update(state[1]["left_out"], state[1]["research_set"] or ())
    yield from ((reference.id, reference.uri) for reference in references if reference.id)
    yield from ((video_id, video_id if "://" in video_id else "") for video_id in video_ids)
    for directory, suffix in (("metrics", ".html"), ("runs", ".json")):
        for file in list_files(workspace.get_directory(directory), suffix):
            text = html.unescape(file.read().decode())
            patterns = {uri: rf"({re.escape(uri)}|{re.escape(str(Location.parse(uri)))})(?![\w./%-])" for uri in uris}
            yield from (
                (uri, uri) for uri, pattern in patterns.items() if _has_suffix(uri) and re.search(pattern, text)
            )


def _has_suffix(uri: str) -> bool:
    """Distinguish a media file from a directory, such as a source, that a record names."""
    return "." in _get_file_name(uri)


def list_files(directory: Location, suffix: str) -> Iterator[Location]:
    return (directory / info.base_name for info in directory.list_directory() if info.base_name.endswith(suffix))


def _list_uris(name: str) -> set[str]:
    location = Location.parse(name)
    return {location.uri, location.resolve_symlinks().uri, (location.parent.resolve_symlinks() / location.name).uri}


def _get_file_name(uri: str) -> str:
    return uri.rpartition("/")[2]


def _read_matching_rows(ids: set[str], file_names: set[str], file: Location) -> set[tuple[str, str]]:
    """Return (id, uri) of the rows that have one of the `ids`, or a URI that ends in one of the `file_names`."""
    try:
        with pq.ParquetFile(file.path, filesystem=file.filesystem) as parquet:
            rows = parquet.read(["id", "uri"], use_threads=False)
    except pa.ArrowInvalid:  # A killed run left the file incomplete. It is deleted as unreferenced.
        return set()
    uris = pc.fill_null(rows["uri"], "") if "uri" in rows.column_names else pa.repeat("", len(rows))
    has_name = pc.is_in(pc.replace_substring_regex(uris, "(?s)^.*/", ""), pa.array(file_names - {""}, pa.string()))
    is_match = pc.or_(has_name, pc.is_in(rows["id"], pa.array(ids, pa.string())))
    return set(zip(rows["id"].filter(is_match).to_pylist(), uris.filter(is_match).to_pylist(), strict=True))
