"""Option factories, value parsers, and the options that several commands share."""

from typing import Any

import click

from medspark.core.errors import UserError


def make_option(*names: str, **attributes: Any) -> click.Option:
    """Return an option whose value is passed to the command's function as the keyword of the same name."""
    return click.Option(names, **attributes)


def make_flag(name: str, help_text: str) -> click.Option:
    return make_option(name, is_flag=True, help=help_text)


def make_repeatable_option(*names: str, **attributes: Any) -> click.Option:
    """Return an option whose value is the list of its occurrences, or None if it is omitted."""
    return make_option(
        *names, multiple=True, callback=lambda _context, _option, values: list(values) or None, **attributes
    )


def make_single_value_option(name: str, **attributes: Any) -> click.Option:
    """Return an option that rejects a second value, which would otherwise silently replace the first."""

    def get_single_value(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> str | None:
        if len(values) > 1:
            context.fail(f"Give {name} only once.")
        return values[0] if values else None

    return make_option(name, multiple=True, callback=get_single_value, **attributes)


def parse_number(text: str) -> float:
    """Parse a float. Unlike click's FLOAT, the error for an input such as `50%` shows the expected format."""
    try:
        return float(text)
    except ValueError:
        raise click.BadParameter(f"write a plain number, such as 12.5, not {text!r}") from None


def parse_time(text: str) -> float | None:
    """Parse a time such as `83.5` or `1:23.5`, and return it in seconds."""
    from medspark.inputs.labels.value_parsing import parse_seconds

    try:
        return parse_seconds(text, "The time")
    except UserError as error:
        raise click.BadParameter(str(error)) from None  # click adds the option's name


SOURCE = click.Argument(["source"])
WORKSPACE = make_option(
    "-w", "--workspace", required=True, metavar="WS", help="the workspace: a directory or an s3:// prefix"
)
LABELS = make_repeatable_option(
    "--labels",
    required=True,
    metavar="LABELS",
    help="a table with `path` or `id` and `event`, or a directory per event; repeatable, later ones take precedence",
)
TEST_LABELS = make_repeatable_option("--labels", metavar="LABELS", help="labels whose test videos are excluded")
ENCODER = make_option(
    "--encoder", metavar="NAME", help="a pretrained encoder: yamnet, its .tflite file, or a Whisper or AST model"
)
ONLY = make_repeatable_option("--only", metavar="LABELS", help="index only the videos that these labels name")
EXCLUDE = make_repeatable_option(
    "--exclude", metavar="GLOB", help="omit matching files and directories, at any depth; repeatable"
)
MEDIA_ROOT = make_option(
    "--media-root", metavar="DIRECTORY", help="the base directory of a manifest's or YFCC100M's files"
)
CSV = make_flag("--csv", "print the result as CSV")
SINGLE_EVENT = make_single_value_option("--event", metavar="EVENT", help="only this event")
RETRAIN = make_flag("--retrain", "refit the unsupervised models (autoencoder, codebook) on the current index")
MIN_SCORE = make_option("--min-score", type=parse_number, metavar="S", help="exclude lower scores")
OCCURRENCES = make_flag("--occurrences", "one row per occurrence, including low-scoring ones")
DETECTED = make_flag("--detected", "only rows at or above the event's threshold")
MODEL = make_option("--model", metavar="ID", help="an earlier model, as `status` lists them")

COMMON_OPTIONS = (
    make_option("--config", metavar="FILE", help="settings: a TOML file, or a preset such as amid-2"),
    make_repeatable_option("--set", "assignments", metavar="KEY=VALUE", help="one setting; repeatable"),
    make_repeatable_option("--detector", "detectors", metavar="NAME", help="a detector to use; repeatable"),
    make_flag("--json", "print the result as one JSON document"),
)
"""The options that every command accepts."""
