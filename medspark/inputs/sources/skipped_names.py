"""Names of directories and files that contain deleted videos, old versions or low-resolution copies."""

import re
from collections.abc import Iterator

SYSTEM = "system"
"""The reason for a directory of tool metadata. It is not counted."""

SKIP_REASONS = ("recycle_bin", "snapshot", "proxy", "symlink", "excluded")
"""The reasons that `index` counts. A skipped directory counts once, and is not entered."""

_DIRECTORY_NAMES = re.compile(
    r"(?i)(?P<recycle_bin>[#@.]recycle|\$recycle\.bin|\.Trash(es|-\d+)?|(?-i:RECYCLER)|Network Trash Folder)"
    r"|(?P<snapshot>[#~]snapshot|\.snap(shots?)?|\.zfs|@Recently-Snapshot|@sharesnap|@GMT-[\d.-]+|\.stversions)"
    rf"|(?P<{SYSTEM}>\.git|__MACOSX|@eaDir|\.@__thumb|\.AppleDouble|\.Spotlight-V100|lost\+found"
    r"|System Volume Information)"
)
_ANDROID_TRASH = re.compile(r"\.trashed-\d+-")
_INSTA360_PROXY = re.compile(r"(PRO_)?LRV(_\d{8}_\d{6})_\d\d(_\d+)\.\w+")
_VIDEO_EXTENSIONS = ("mp4", "mov", "360", "osv")


def classify_directory_name(name: str) -> str | None:
    """Return `recycle_bin`, `snapshot` or `system`, or None for an ordinary directory."""
    match = _DIRECTORY_NAMES.fullmatch(name)
    return match.lastgroup if match else None


def is_trashed_file(name: str) -> bool:
    """Return whether Android has renamed the file in place to mark it as deleted."""
    return bool(_ANDROID_TRASH.match(name))


def iter_original_names(name: str) -> Iterator[str]:
    """Yield the names that the original of a camera's proxy file can have. Any other file yields none."""
    stem, _, extension = name.rpartition(".")
    if match := _INSTA360_PROXY.fullmatch(name):
        yield from (f"{match[1] or ''}VID{match[2]}_00{match[3]}.{suffix}" for suffix in ("insv", "mp4"))
    elif extension.lower() in ("lrv", "lrf"):
        # GoPro names the proxy GL..., and the original GX... (HEVC), GH... (AVC) or GS... (360).
        prefixes = {"GL": ("GX", "GH", "GS"), "gl": ("gx", "gh", "gs")}.get(stem[:2], ())
        stems = [*(prefix + stem[2:] for prefix in prefixes), stem]
        cases = (str.upper, str.lower) if extension.isupper() else (str.lower, str.upper)
        for suffix in _VIDEO_EXTENSIONS:
            yield from dict.fromkeys(f"{original}.{set_case(suffix)}" for set_case in cases for original in stems)
