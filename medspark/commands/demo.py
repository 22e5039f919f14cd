"""The `demo` command: generate a small synthetic corpus and run the whole pipeline on it."""

import logging
from pathlib import Path
from typing import Unpack

from medspark.commands.run import run
from medspark.commands.synthetic_corpus import make_corpus, make_long_recording
from medspark.config import Options, load_settings
from medspark.core.errors import UserError
from medspark.core.location import PathLike
from medspark.core.results import DemoResult

log = logging.getLogger(__name__)


def demo(
    folder: PathLike = "medspark-demo", *, workspace: PathLike | None = None, **options: Unpack[Options]
) -> DemoResult:
    """Generate videos and labels in the directory `folder`, call `run` on them, and return its result.

    `workspace` defaults to the subdirectory `workspace` of `folder`. The result also has its path.
    """
    load_settings(options)
    output_directory = Path(folder)
    marker_file = output_directory / ".medspark-demo"
    if output_directory.is_file() or (
        not marker_file.exists() and any((output_directory / name).exists() for name in ("videos", "labels.csv"))
    ):
        raise UserError(f"The demo would overwrite files in {output_directory}: pass another directory.")
    output_directory.mkdir(parents=True, exist_ok=True)
    marker_file.touch()
    log.info("Generating synthetic videos in %s", output_directory / "videos")
    video_directory, labels_file = make_corpus(output_directory, unlabelled_per_class=5, hard=True)
    make_long_recording(video_directory / "long-recording.mp4")
    workspace = workspace or output_directory / "workspace"
    return {**run(video_directory, workspace, labels=labels_file, **options), "workspace": str(workspace)}
