"""The commands that return hits: `search`, `sounds` and `detect`."""

from collections.abc import Iterator
from math import ceil
from typing import TYPE_CHECKING, Any

import click

import medspark
from medspark.cli.command import Command
from medspark.cli.display import format_table, format_video_name
from medspark.cli.options import (
    CSV,
    DETECTED,
    MIN_SCORE,
    MODEL,
    OCCURRENCES,
    SINGLE_EVENT,
    WORKSPACE,
    make_flag,
    make_option,
    make_repeatable_option,
    make_single_value_option,
    parse_time,
)
from medspark.core.formatting import format_timestamp
from medspark.core.results import HitRow, SoundRow

if TYPE_CHECKING:
    import pyarrow as pa

_SOUND = make_repeatable_option(
    "--sound", metavar="NAME", help="one of the names that `medspark sounds` lists; repeatable"
)


def _run_search(**keywords: Any) -> pa.Table:
    """`search` warns only about its default limit. The command also warns when an explicit --top truncates."""
    from medspark.retrieval.search import search, warn_if_truncated

    rows = search(**keywords)
    if keywords["top"] is not None:
        warn_if_truncated(rows)
    return rows


def format_hits(result: pa.Table) -> Iterator[str]:
    rows: list[HitRow] = result.to_pylist()
    if not rows:
        yield "No hits."
        return
    intervals = (f"{format_timestamp(row['start_s'])}-{format_timestamp(ceil(row['end_s']))}" for row in rows)
    table_rows = (
        [*_format_score_columns(row), interval, format_video_name(row["uri"], row["id"])]
        for row, interval in zip(rows, intervals, strict=True)
    )
    header = ["similarity"] if rows[0]["detected"] is None else ["score", "detected", "event"]
    yield from format_table([*header, "time", "video"], table_rows)


def _format_score_columns(row: HitRow) -> list[object]:
    return (
        [row["score"]] if row["detected"] is None else [row["score"], "yes" if row["detected"] else "no", row["event"]]
    )


def format_sounds(result: pa.Table) -> Iterator[str]:
    rows: list[SoundRow] = result.to_pylist()
    yield from format_table(
        ["videos", "share", "sound"], ([row["videos"], f"{row['share']:6.1%}", row["sound"]] for row in rows)
    )


COMMANDS = (
    Command(
        "search",
        "Find the moments of a sound by name, like a clip, or of a trained event",
        options=[
            WORKSPACE,
            _SOUND,
            make_repeatable_option(
                "--like", metavar="FILE", help="a file, or an indexed video's id or name; repeatable"
            ),
            make_single_value_option("--event", metavar="EVENT", help="a trained event"),
            make_option(
                "--start",
                "start_s",
                type=parse_time,
                metavar="TIME",
                help="the start of the --like query: 83.5 or 1:23.5",
            ),
            make_option("--end", "end_s", type=parse_time, metavar="TIME", help="the end of the --like query"),
            make_repeatable_option(
                "--labels", metavar="REVIEW", help="verdicts that rerank --sound or --like; repeatable"
            ),
            make_single_value_option(
                "--name", metavar="EVENT", help="the event name for --sound or --like hits and their review"
            ),
            make_option("--top", type=int, metavar="N", help="the maximum number of rows  [default: 20]"),
            make_flag("--all", "every row, with no limit"),
            OCCURRENCES,
            DETECTED,
            MIN_SCORE,
            make_flag("--unlabelled", "only unlabelled hits, as CSV with a `verdict` column to fill in"),
            make_flag("--uncertain", "the hits nearest the threshold, not the top ones"),
            MODEL,
            CSV,
        ],
        examples=[
            "-w ws --sound Dog --top 50",
            "-w ws --like clip.mp4 --start 10 --end 15",
            "-w ws --like clip.mp4 --name parade --unlabelled > review.csv",
            "-w ws --like clip.mp4 --labels review.csv",
            "-w ws --event siren --occurrences --detected --all --csv",
        ],
        load_function=lambda: _run_search,
        format_result=format_hits,
    ),
    Command(
        "sounds",
        "List the sounds that can be searched for by name, and how many videos have each",
        options=[WORKSPACE, CSV],
        examples=["-w ws"],
        load_function=lambda: medspark.sounds,
        format_result=format_sounds,
    ),
    Command(
        "detect",
        "Score files directly, without indexing them",
        details="Each FILE is a video or audio file, or a directory of them.",
        options=[
            click.Argument(["files"], nargs=-1, required=True, metavar="FILE..."),
            make_option("-w", "--workspace", metavar="WS", help="the workspace whose current model to use"),
            SINGLE_EVENT,
            _SOUND,
            OCCURRENCES,
            DETECTED,
            MIN_SCORE,
            make_option(
                "--model", metavar="MODEL", help="an earlier model's id; or with no workspace, a saved model's file"
            ),
            CSV,
        ],
        examples=[
            "new.mp4 other.mov -w ws --min-score 0.1",
            "new.mp4 -w ws --sound Siren",
            "new.mp4 --model events.medspark --occurrences",
        ],
        load_function=lambda: medspark.detect,
        format_result=format_hits,
    ),
)
