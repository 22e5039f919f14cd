"""Name an option in a message as its caller writes it: a flag on the command line, and a keyword in Python."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

_IRREGULAR_FLAGS = {"detectors": "--detector", "end_s": "--end", "settings": "--set", "start_s": "--start"}

_flag_names_enabled = False  # Not a ContextVar, which the threads that a command starts would not inherit.


def get_flag_names_enabled() -> bool:
    """Return whether messages in this process name flags, and not keywords."""
    return _flag_names_enabled


@contextmanager
def use_flag_names(enabled: bool = True) -> Iterator[None]:
    """Make messages name flags (or keywords, if not `enabled`) in every thread, until the block ends."""
    global _flag_names_enabled
    previous_value, _flag_names_enabled = _flag_names_enabled, enabled
    try:
        yield
    finally:
        _flag_names_enabled = previous_value


def format_option(keyword: str, value: object = None) -> str:
    """Return `--min-score` on the command line and `min_score` in Python, for the keyword `min_score`.

    With a `value`, return `--min-score 0.5` or `min_score=0.5`. A value of True gives `--prune` or `prune=True`.
    """
    if not _flag_names_enabled:
        return keyword if value is None else f"{keyword}={value!r}"
    flag = _IRREGULAR_FLAGS.get(keyword, "--" + keyword.replace("_", "-"))
    return flag if value is None or value is True else f"{flag} {shlex.quote(str(value))}"


def format_setting(key: str, value: str | float) -> str:
    """Return `--set training.ranks=2` on the command line and `settings={'training.ranks': 2}` in Python."""
    if not _flag_names_enabled:
        return format_option("settings", {key: value})
    return format_option("settings", f"{key}={str(value).lower() if isinstance(value, bool) else value}")
