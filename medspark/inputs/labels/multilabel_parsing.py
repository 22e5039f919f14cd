"""Parse cells that list several events, and distinguish them from event names that contain a comma."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Set

from medspark.inputs.labels.label import normalise_name
from medspark.inputs.labels.value_parsing import parse_event_name

log = logging.getLogger(__name__)

_MAX_NAME_TOKENS = 16  # Bounds the search for known names that contain commas, which is otherwise cubic.
# A comma inside an event name is followed by a space, or is between digits.
_LIST_SEPARATOR = re.compile(r"[;|]|(?<!\d),(?! )|,(?![ \d])")
# The quantifiers are possessive, since backtracking over the spaces takes exponential time.
_PRINTED_LIST = re.compile(r"""\[\s*+(?:(?:'[^']*'|"[^"]*")\s*+,?\s*+)*\]""")


def split_event_lists(cells: Collection[str]) -> dict[str, list[str]]:
    """Map each distinct cell to its event names. An empty list denotes background.

    `a;b`, `a|b` and `a,b` are lists if an item also occurs in another cell. `a, b` is a list if every item is a known
    event.
    """
    names_by_cell = {cell: _split_cell(cell) for cell in cells}
    distinct_lists = {frozenset(map(normalise_name, names)) for names in names_by_cell.values()}
    list_counts = Counter(name for names in distinct_lists for name in names)
    for cell, names in names_by_cell.items():
        if (
            len(names) > 1
            and not _PRINTED_LIST.fullmatch(cell)
            and all(list_counts[normalise_name(name)] < 2 for name in names)
        ):
            log.warning("%r is read as one event, since no item of it is in another row. Use a row per event.", cell)
            names_by_cell[cell] = [cell]

    events: set[str] = set()
    events_by_name = {}
    for name in sorted(
        {name for names in names_by_cell.values() for name in names}, key=lambda name: (name.count(","), name)
    ):
        events_by_name[name] = _split_into_known_events(name, events)
        events.update(map(normalise_name, events_by_name[name]))
    return {cell: [event for name in names for event in events_by_name[name]] for cell, names in names_by_cell.items()}


def _split_cell(cell: str) -> list[str]:
    if _PRINTED_LIST.fullmatch(cell):  # The format in which pandas writes a column of lists.
        texts = [quoted[1:-1] for quoted in re.findall(r"""'[^']*'|"[^"]*\"""", cell)]
    else:
        texts = _LIST_SEPARATOR.split(cell)
    return [name for name in map(parse_event_name, texts) if name]


def _split_into_known_events(name: str, events: Set[str]) -> list[str]:
    """Split `name` at commas into `events`, which may contain commas themselves. Return [name] if that fails."""
    tokens = name.split(",")
    segmentations: dict[int, list[str]] = {0: []}
    for end in range(1, len(tokens) + 1):
        for start in (start for start in range(max(0, end - _MAX_NAME_TOKENS), end) if start in segmentations):
            event = ",".join(tokens[start:end]).strip()
            if normalise_name(event) in events:
                segmentations.setdefault(end, [*segmentations[start], event])
    if len(tokens) in segmentations:
        return segmentations[len(tokens)]
    if any(normalise_name(token) in events for token in tokens):
        log.warning("%r is read as one event, since not every item of it is an event. Separate events with ';'.", name)
    return [name]
