"""The commands that inspect and compact a workspace."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import medspark
from medspark.cli import display
from medspark.cli.command import Command
from medspark.cli.options import WORKSPACE, make_flag, make_option, parse_number
from medspark.core.results import CompactResult, SettingsTree, StatusResult

if TYPE_CHECKING:
    import pyarrow as pa


def _get_status(
    workspace: str, videos: bool, config: str | None, settings: SettingsTree, **_: object
) -> StatusResult | pa.Table:
    medspark.settings(config=config, settings=settings)  # No setting is used here, but invalid ones are reported.
    return medspark.videos(workspace) if videos else medspark.status(workspace)


def _format_status(result: StatusResult | pa.Table) -> Iterator[str]:
    if isinstance(result, dict):
        return display.format_status_result(cast(StatusResult, result))
    return display.format_videos(result.to_pylist())


def _format_compaction(result: CompactResult) -> Iterator[str]:
    yield from display.format_compact_result(result)
    if result["dropped_models"]:
        yield f"Models dropped: {', '.join(result['dropped_models'])}"


COMMANDS = (
    Command(
        "status",
        "Summarise the contents of the workspace",
        options=[WORKSPACE, make_flag("--videos", "print one row per video")],
        examples=["-w ws --videos"],
        load_function=lambda: _get_status,
        format_result=_format_status,
    ),
    Command(
        "config",
        "Print the effective settings, as TOML",
        options=[make_option("-w", "--workspace", metavar="WS", help="include this workspace's feature settings")],
        examples=["--config conf/amid.toml --set bow.svr.models=50", "-w ws"],
        load_function=lambda: medspark.settings,
        format_result=display.format_toml,
    ),
    Command(
        "compact",
        "Merge small files and delete unreferenced ones",
        options=[
            WORKSPACE,
            make_option(
                "--keep-hours",
                type=parse_number,
                default=24,
                show_default=True,
                metavar="H",
                help="retention period of unreferenced files",
            ),
            make_option(
                "--keep-models", type=int, metavar="N", help="drop older models, but not the current or served one"
            ),
            make_option(
                "--keep-days",
                type=parse_number,
                metavar="D",
                help="delete older run summaries, reports and feed history",
            ),
        ],
        examples=["-w ws", "-w ws --keep-hours 12 --keep-models 3 --keep-days 90"],
        load_function=lambda: medspark.compact,
        format_result=_format_compaction,
    ),
)
