"""The command that starts the web interface."""

import json
import signal
from typing import Any

import click

import medspark
from medspark.cli.command import Command
from medspark.cli.options import WORKSPACE, make_option


def _run_server(**keywords: Any) -> None:
    """Serve until interrupted. The address is the command's result, so it is printed at start-up."""
    context = click.get_current_context()

    def print_address(address: str) -> None:
        message = f"Open {address}\nVerdicts are saved as you give them. Ctrl-C stops the server."
        print(json.dumps({"address": address}) if context.params["json"] else message, flush=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # This also stops a running training job.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # In a background job, training would inherit SIG_IGN.
    medspark.serve(**keywords, announce=print_address)
    context.exit()


COMMANDS = (
    Command(
        "serve",
        "Search, play and label hits, and train, in a browser",
        details="The server binds to loopback only. Training from the page uses this command's settings.",
        options=[WORKSPACE, make_option("--port", default=0, metavar="N", help="default: any free port")],
        examples=["-w ws", "-w ws --port 8000"],
        format_result=lambda _: (),
        load_function=lambda: _run_server,
    ),
)
