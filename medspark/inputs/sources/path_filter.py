"""Select the paths below a source's root: apply its glob and `exclude`, and skip duplicates of a video."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from medspark.core.errors import UserError
from medspark.core.location import Location, PathLike
from medspark.core.option_names import format_option
from medspark.inputs.sources.directory_listing import NOT_MEDIA, stat_file
from medspark.inputs.sources.skipped_names import classify_directory_name, is_trashed_file, iter_original_names

Globs = PathLike | Iterable[PathLike]

NOT_MEDIA_REASON = "passed_over"
_OUT_OF_SCOPE = "out_of_scope"
_NOT_MEDIA = re.compile(NOT_MEDIA)


def match_glob(path: str, pattern: str, *, prefix: bool = False) -> bool:
    """Match by shell rules, with `**` for any depth. A matched directory matches everything below it.

    With `prefix`, return whether something below `path` could match.
    """

    def match_components(names: list[str], pattern_components: list[str]) -> bool:
        if not names:
            return prefix or not pattern_components
        if not pattern_components:
            return True
        if pattern_components[0] == "**":
            return match_components(names, pattern_components[1:]) or match_components(names[1:], pattern_components)
        return (names[0] == pattern_components[0] or fnmatchcase(names[0], pattern_components[0])) and match_components(
            names[1:], pattern_components[1:]
        )

    return match_components(path.split("/"), pattern.split("/"))


def parse_globs(exclude: Globs | None) -> tuple[str, ...]:
    """Return the `exclude` argument, which is one glob or several, as strings."""
    try:
        values = [exclude] if isinstance(exclude, str | os.PathLike) else exclude or ()
        globs = tuple(os.fspath(value) for value in values)
    except TypeError:
        raise UserError(f"exclude must be a glob or a list of globs, not {exclude!r}.") from None
    if not all(globs):
        raise UserError(f"{format_option('exclude')} is empty: pass a glob, such as '*.wav' or 'raw/drafts'.")
    return globs


@dataclass(frozen=True, kw_only=True)
class Exclusions:
    """The `exclude` globs, resolved on the driver so that executors do not use their own working directory."""

    root: Location
    relative_globs: tuple[str, ...] = ()
    absolute_globs: tuple[Location, ...] = ()

    @classmethod
    def from_globs(cls, globs: Iterable[str], root: Location) -> Exclusions:
        """Resolve `globs` for the source at `root`.

        A relative glob matches at any depth below `root`. If it contains a slash, it also matches from the working
        directory.
        """
        relative_globs, absolute_globs = [], []
        for glob in globs:
            if not glob.startswith(("/", "~/")) and "://" not in glob:
                relative_globs.append(f"**/{os.path.normpath(glob)}")
            if "/" in glob.rstrip("/") or glob.startswith("/"):
                absolute_globs.append(_resolve_root_alias(Location.parse(glob), root))
        return cls(root=root, relative_globs=tuple(relative_globs), absolute_globs=tuple(absolute_globs))

    def matches(self, location: Location) -> bool:
        relative_path = location.path.removeprefix(self.root.path.rstrip("/") + "/")
        return any(match_glob(relative_path, glob) for glob in self.relative_globs) or any(
            glob.scheme == location.scheme and match_glob(location.path, glob.path) for glob in self.absolute_globs
        )


def _resolve_root_alias(glob: Location, root: Location) -> Location:
    """Resolve the symlinks that lead to `root`, as the listing does. Those below it stay, since they are listed."""
    names = glob.path.split("/")
    for component_count in range(2, len(names) + 1):
        if glob.with_path("/".join(names[:component_count])).resolve_symlinks() == root:
            return glob.with_path("/".join([root.path.rstrip("/"), *names[component_count:]]))
    return glob


@dataclass(frozen=True, kw_only=True)
class PathFilter:
    """Returns the reason why a path is not listed. It is stateless, so the result is the same on every executor."""

    root: Location
    exclusions: Exclusions
    pattern: str | None = None
    """The source's glob, as an absolute path."""
    workspace: Location | None = None

    def get_directory_skip_reason(self, directory: Location) -> str | None:
        """Return why the directory is not entered, given that its parent is."""
        if reason := self._classify_directory(directory):
            return reason
        # A glob can match files through the link and not through its target, so each file is then checked.
        target = directory.resolve_symlinks()
        is_alias = self.pattern is None and target != directory and os.path.isdir(target.path)
        return "symlink" if is_alias and self._is_entered(target) else None

    def get_file_skip_reason(self, file: Location, target: Location | None) -> str | None:
        """Return why the file is not listed, given that its directory is entered. `target` is as in `FileEntry`."""
        if reason := self._classify_file(file):
            return reason
        if target is not None and self._is_entered(target.parent) and not self._classify_file(target):
            return "symlink"
        return None

    def is_skipped(self, file: Location) -> bool:
        """Return whether the listing deliberately omits this file, or any of its ancestor directories."""
        if not self._is_under_root(file):
            return False
        if any(map(self.get_directory_skip_reason, self._list_directories(file.parent))):
            return True
        return self.get_file_skip_reason(file, _resolve_target(file)) is not None

    def _classify_directory(self, directory: Location) -> str | None:
        if directory == self.workspace or (self.pattern and not match_glob(directory.path, self.pattern, prefix=True)):
            return _OUT_OF_SCOPE
        return classify_directory_name(directory.name) or ("excluded" if self.exclusions.matches(directory) else None)

    def _classify_file(self, file: Location) -> str | None:
        if not self._is_pattern_match(file):
            return _OUT_OF_SCOPE
        if _NOT_MEDIA.search(file.name):
            return NOT_MEDIA_REASON
        if self.exclusions.matches(file):
            return "excluded"
        if is_trashed_file(file.name):
            return "recycle_bin"
        originals = (file.parent / name for name in iter_original_names(file.name))
        return "proxy" if any(self._is_pattern_match(other) and stat_file(other).size for other in originals) else None

    def _is_pattern_match(self, file: Location) -> bool:
        return self.pattern is None or match_glob(file.path, self.pattern)

    def _is_under_root(self, location: Location) -> bool:
        return location == self.root or location.uri.startswith(self.root.uri.rstrip("/") + "/")

    def _is_entered(self, real_directory: Location) -> bool:
        directories = self._list_directories(real_directory)
        return self._is_under_root(real_directory) and not any(map(self._classify_directory, directories))

    def _list_directories(self, directory: Location) -> list[Location]:
        """Return the directory and its ancestors below the root."""
        directories = []
        while len(directory.path) > len(self.root.path):
            directories.append(directory)
            directory = directory.parent
        return directories


def _resolve_target(file: Location) -> Location | None:
    """Return the real path of an existing file that is reached through a symlink, or else None."""
    target = file.resolve_symlinks()
    return target if target != file and os.path.isfile(target.path) else None
