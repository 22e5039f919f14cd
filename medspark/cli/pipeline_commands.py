"""The commands of the main pipeline, from indexing to export."""

import click

import medspark
from medspark.cli import display, search_commands
from medspark.cli.command import Command
from medspark.cli.options import (
    DETECTED,
    ENCODER,
    EXCLUDE,
    LABELS,
    MEDIA_ROOT,
    MIN_SCORE,
    MODEL,
    OCCURRENCES,
    ONLY,
    RETRAIN,
    SINGLE_EVENT,
    SOURCE,
    WORKSPACE,
    make_flag,
    make_option,
)

_SOURCE_HELP = "SOURCE is a directory, a glob, an s3:// prefix, or a manifest with `path`."

COMMANDS = (
    Command(
        "demo",
        "Generate a small synthetic corpus and run the pipeline on it",
        details="FOLDER is the output directory, by default medspark-demo.",
        options=[
            click.Argument(["folder"], default="medspark-demo"),
            make_option("-w", "--workspace", metavar="WS", help="default: `workspace` in that directory"),
        ],
        examples=[""],
        load_function=lambda: medspark.demo,
        format_result=display.format_demo_result,
    ),
    Command(
        "run",
        "Index, train, evaluate and score",
        details=_SOURCE_HELP,
        options=[SOURCE, WORKSPACE, LABELS, ENCODER, ONLY, EXCLUDE, MEDIA_ROOT, RETRAIN],
        examples=["videos/ --labels labels.csv -w ws"],
        load_function=lambda: medspark.run,
        prestart_jvm=True,
        format_result=display.format_run_result,
    ),
    Command(
        "index",
        "Decode new and changed videos, and store their features",
        details=_SOURCE_HELP,
        options=[
            SOURCE,
            WORKSPACE,
            ENCODER,
            ONLY,
            EXCLUDE,
            MEDIA_ROOT,
            make_flag("--prune", "remove the videos that are no longer in this source"),
            make_flag("--force-prune", "prune even if they are over 20% of the source"),
            make_flag("--retry-failed", "retry every failed video"),
            make_flag("--redecode", "decode again the videos that an older version's decoder read"),
            make_option(
                "--moved-from", metavar="OLD", help="the previous directory; unchanged videos keep their scores"
            ),
            make_option("--moved-to", metavar="NEW", help="the new directory, if it is not SOURCE"),
        ],
        examples=[
            "videos/ -w ws",
            "videos/ -w ws --encoder yamnet",
            "yfcc100m_dataset --media-root s3://bucket/yfcc --only yli-med.tsv -w ws",
        ],
        load_function=lambda: medspark.index,
        prestart_jvm=True,
        format_result=display.format_index_result,
    ),
    Command(
        "train",
        "Fit the detectors on the labelled videos outside the test split",
        options=[
            WORKSPACE,
            LABELS,
            make_flag("--add", "keep the labels, and so the events, of the current model"),
            RETRAIN,
        ],
        examples=["--labels labels.csv -w ws", "--add --labels review.csv -w ws"],
        load_function=lambda: medspark.train,
        prestart_jvm=True,
        format_result=display.format_train_result,
        details="An example can be a video of the collection, an interval of one, or a short clip that is indexed too.",
    ),
    Command(
        "evaluate",
        "Test by split or by fold, and write the metrics and a report",
        options=[
            WORKSPACE,
            LABELS,
            make_option("--folds", type=int, metavar="N", help="use N folds, ignoring the labels' split and folds"),
        ],
        examples=["--labels labels.csv -w ws", "--labels labels.csv -w ws --folds 10 --detector bow"],
        load_function=lambda: medspark.evaluate,
        prestart_jvm=True,
        format_result=display.format_metrics,
    ),
    Command(
        "score",
        "Score the videos that the current model has not scored",
        options=[WORKSPACE],
        examples=["-w ws"],
        load_function=lambda: medspark.score,
        prestart_jvm=True,
        format_result=display.format_score_result,
    ),
    *search_commands.COMMANDS,
    Command(
        "export",
        "Write detections as a table, label tracks, subtitles, clips or NIST's files",
        options=[
            WORKSPACE,
            make_option(
                "--out",
                required=True,
                metavar="URI",
                help="a .csv or .parquet file, a directory for --format, or a stem for --trials",
            ),
            make_option("--format", metavar="NAME", help="audacity, vtt or clips: files of the detected occurrences"),
            make_option(
                "--since", metavar="LAST_RUN", help="only changes since the export that returned this `last_run`"
            ),
            SINGLE_EVENT,
            OCCURRENCES,
            DETECTED,
            MIN_SCORE,
            MODEL,
            make_option(
                "--trials", metavar="FILE", help="a trial index: write OUT.detection.csv and OUT.threshold.csv"
            ),
            make_option("--layout", metavar="NAME", help="of those files: plain (the default), med13 or med14"),
        ],
        examples=[
            "-w ws --occurrences --detected --out detections.csv",
            "-w ws --format clips --event siren --out sirens/",
            "-w ws --trials TrialIndex.csv --out submission/system",
        ],
        load_function=lambda: medspark.export,
        format_result=display.format_export_result,
    ),
    Command(
        "save-model",
        "Write the model to one file, which scores files with no workspace",
        options=[WORKSPACE, make_option("--out", required=True, metavar="FILE", help="the file to write"), MODEL],
        examples=["-w ws --out events.medspark"],
        load_function=lambda: medspark.save_model,
        format_result=display.format_save_model_result,
    ),
)
