"""The command class, which calls a function with the options as keyword arguments and prints the result."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click

from medspark.cli.display import format_partial_run
from medspark.cli.options import COMMON_OPTIONS
from medspark.core.errors import TooManyFailuresError, UserError

_JSON_BATCH_ROWS = 10_000


def _print_json_rows(table: Any) -> None:
    """Print an Arrow table as one JSON array, with only a batch of its rows as Python objects at a time."""
    separator = "["
    for batch in table.to_batches(max_chunksize=_JSON_BATCH_ROWS):
        if batch.num_rows:
            print(separator + json.dumps(batch.to_pylist(), indent=2, allow_nan=False)[1:-2], end="")
            separator = ","
    print("\n]" if table.num_rows else "[]")


def _print_result[Result](result: Result, format_result: Callable[[Result], Iterable[str]], *, as_json: bool) -> None:
    for line in [json.dumps(result, indent=2, allow_nan=False)] if as_json else format_result(result):
        print(line)


class Command[Result](click.Command):
    """A command whose function returns `Result`: a dictionary, or an Arrow table.

    Args:
        summary: The line in the list of commands. `details` follows it in the command's own help.
        examples: The arguments of each example call.
        load_function: Returns the function, as in `lambda: medspark.train`. `--help` does not call it, and so does
            not import the function's module.
        format_result: Formats the result as lines of text.
        prestart_jvm: Whether to launch the JVM while the function's module is imported.
    """

    def __init__(
        self,
        name: str,
        summary: str,
        *,
        options: Sequence[click.Parameter],
        examples: Sequence[str],
        load_function: Callable[[], Callable[..., Result]],
        format_result: Callable[[Result], Iterable[str]],
        details: str = "",
        prestart_jvm: bool = False,
    ) -> None:
        super().__init__(name, params=[*options, *COMMON_OPTIONS], help=f"{summary}.\n\n{details}", short_help=summary)
        self.examples, self.load_function, self.format_result, self.prestart_jvm = (
            examples,
            load_function,
            format_result,
            prestart_jvm,
        )

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_paragraph()
        for arguments in self.examples:
            formatter.write(f"Example: medspark {self.name} {arguments}".rstrip() + "\n")

    def invoke(self, ctx: click.Context) -> None:
        if self.prestart_jvm and ctx.obj["owns_process"]:
            from medspark.spark.session import start_jvm_async

            start_jvm_async()
        from medspark.config import parse_assignment

        keywords = dict(ctx.params)
        as_json, as_csv = keywords.pop("json"), keywords.pop("csv", False)
        if as_csv and as_json:
            raise UserError("Give either --csv or --json.")
        keywords["settings"] = dict(map(parse_assignment, keywords.pop("assignments") or ()))
        try:
            result = self.load_function()(**keywords)
        except TooManyFailuresError as error:
            _print_result(error.summary, format_partial_run, as_json=as_json)
            raise
        if as_csv or (keywords.get("unlabelled") and not as_json):
            from medspark.scoring.hits import iter_csv_chunks

            sys.stdout.buffer.writelines(iter_csv_chunks(result))
        elif as_json and not isinstance(result, dict):
            _print_json_rows(result)
        else:
            _print_result(result, self.format_result, as_json=as_json)
