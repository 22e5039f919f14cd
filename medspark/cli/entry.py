"""The `medspark` command. Results go to stdout, and everything else to stderr.

Exit codes: 0 for success, 2 for a `UserError`, 130 for Ctrl-C, and 1 for any other failure.

The commands are imported only after the handler for Ctrl-C is installed.
"""

import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from medspark.cli import interrupts
from medspark.core.credentials import redact_credentials, redact_errors
from medspark.core.errors import MedsparkError, UserError
from medspark.core.option_names import use_flag_names
from medspark.core.startup import configure_query_process

log = logging.getLogger("medspark")


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because an active progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        from medspark.cli.display import escape_control_characters

        prefix = {logging.WARNING: "Note: ", logging.ERROR: "Error: "}.get(record.levelno, "")
        print(prefix + escape_control_characters(redact_credentials(record.getMessage())), file=sys.stderr, flush=True)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command in `arguments`, or else in `sys.argv`, and exit with its exit code."""
    debug = bool(os.environ.get("MEDSPARK_DEBUG"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # cron's locale may not encode every character.
    log.handlers, log.propagate = [_StderrHandler()], False
    log.setLevel(logging.DEBUG if debug else logging.INFO)
    if arguments is None and sys.argv[1:2] in (["search"], ["sounds"], ["detect"], ["status"]):
        configure_query_process()
    try:
        with interrupts.handle_interrupts(owns_process=arguments is None), redact_errors(), use_flag_names():
            _execute_command(list(sys.argv[1:] if arguments is None else arguments), owns_process=arguments is None)
            sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        interrupts.exit_after_interrupt()
    except (MedsparkError, OSError) as error:
        if debug:
            raise
        log.error("%s", error)
        sys.exit(2 if isinstance(error, UserError) else 1)
    sys.exit(0)


def _execute_command(arguments: list[str], *, owns_process: bool) -> None:
    """Parse `arguments` and run the command. click's `main` would exit with 1 on Ctrl-C and on a closed pipe."""
    import click

    from medspark.cli.group import cli

    try:
        with cli.make_context("medspark", arguments, obj={"owns_process": owns_process}) as context:
            cli.invoke(context)
    except click.exceptions.Exit:  # the help or the version has been printed
        pass
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "medspark"
        raise UserError(f"{error.format_message().rstrip('.')} (see `{command} --help`).") from None
