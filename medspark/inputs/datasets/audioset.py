"""Read AudioSet's segment tables, whose rows list class ids."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace
from functools import cache

from medspark.core.location import Location
from medspark.inputs.labels.label import Label
from medspark.inputs.tables.reader import read_rows

log = logging.getLogger(__name__)

CLASS_COLUMNS = ("mid", "display_name")

_CLASSES_FILE = "class_labels_indices.csv"
_CLASS_IDS = re.compile(r"/[mtg]/\w+(\s*[,;|]\s*/[mtg]/\w+)*")


def is_class_table(header: Set[str]) -> bool:
    return header >= set(CLASS_COLUMNS)


def read_segments(
    labels: Iterable[Label], location: Location, label_sources: Sequence[Location], *, has_youtube_ids: bool
) -> Iterator[Label]:
    """Yield a label for each class id in a row, and mark the rows that are YouTube segments.

    The class ids identify an AudioSet table even if its columns have been renamed. Other rows are yielded unchanged.

    Args:
        location: The table from which `labels` were read.
        label_sources: All label sources. They may include the class table, or a training table, in which case an `eval`
            table is the test split.
        has_youtube_ids: Whether the table has a column of YouTube ids.
    """
    get_class_names = cache(lambda: _read_class_names(location, label_sources))
    is_test = "eval" in location.name.lower() and any(
        "train" in other.name.lower() for other in set(label_sources) - {location}
    )
    for label in labels:
        has_class_ids = label.event.startswith("/") and not label.is_verdict and _CLASS_IDS.fullmatch(label.event)
        if not has_class_ids and not has_youtube_ids:
            yield label
            continue
        events = [label.event]
        if has_class_ids:
            events = [get_class_names().get(class_id, class_id) for class_id in re.findall(r"/./\w+", label.event)]
        split = label.split or ("test" if is_test else "")
        yield from (replace(label, event=event, split=split, is_youtube_segment=True) for event in events)


def _read_class_names(location: Location, label_sources: Sequence[Location]) -> dict[str, str]:
    for table in (*label_sources, location.parent / _CLASSES_FILE):
        if table.name == _CLASSES_FILE and table.is_file():
            return {row["mid"]: row["display_name"] for _, row in read_rows(table, CLASS_COLUMNS)}
    log.warning("%s: events are named by AudioSet's ids, since its directory has no %s.", location, _CLASSES_FILE)
    return {}
