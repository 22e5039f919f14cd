"""The top-level command group. It imports no slow dependency, so that `--help` is fast."""

import difflib
from pathlib import Path

import click

from medspark import __version__
from medspark.cli import deletion_commands, maintenance_commands, pipeline_commands, serve_command, stage_commands

SECTIONS = {
    "Everyday": (*pipeline_commands.COMMANDS, *serve_command.COMMANDS),
    "Cluster stages": stage_commands.COMMANDS,
    "Upkeep": (*maintenance_commands.COMMANDS, *deletion_commands.COMMANDS),
}


class _SectionedGroup(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(str(command.name), str(command.short_help)) for command in commands])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in self.commands:
            (nearest,) = difflib.get_close_matches(cmd_name, self.commands, n=1, cutoff=0)
            ctx.fail(f"Unknown command {cmd_name!r}; the nearest is {nearest!r}.")
        return self.commands[cmd_name]


@click.group(
    cls=_SectionedGroup,
    commands=[command for commands in SECTIONS.values() for command in commands],
    no_args_is_help=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog="Start with `medspark demo`. `medspark COMMAND --help` has each command's options and an example.",
)
@click.version_option(__version__, message="medspark %(version)s")
@click.version_option(
    str(Path(__file__).parents[1]), "--home", message="%(version)s", help="Show the directory with conf/ and jobs/."
)
def cli() -> None:
    """Find events in large video collections from their audio alone."""
