"""The `run` command: execute every stage in order, in one Spark session."""

from typing import Unpack

from medspark.config import Options, load_settings
from medspark.core.location import Location, PathLike
from medspark.core.results import PartialPipelineResult, PipelineResult
from medspark.engine.run import start_run
from medspark.indexing.index import check_failures, index_source, with_encoder
from medspark.indexing.plan import IndexOptions
from medspark.inputs.labels.reading import Labels, read_labels
from medspark.inputs.sources.path_filter import Globs
from medspark.inputs.sources.source import SourceLike, open_source
from medspark.scoring.score import score_index
from medspark.training.pipeline import evaluate_model, fit_model, publish_model
from medspark.workspace.label_binding import bind_labels


def run(
    source: SourceLike,
    workspace: PathLike,
    *,
    labels: Labels,
    encoder: PathLike | None = None,
    only: Labels | None = None,
    exclude: Globs | None = None,
    media_root: PathLike | None = None,
    retrain: bool = False,
    **options: Unpack[Options],
) -> PipelineResult:
    """Index, train, evaluate and score. Return the metrics, with the counts of `index` and `score`.

    Args:
        labels: The labels, as in `train`.
        encoder: Shorthand for the setting `features.encoder`.
        only: As in `index`.
        exclude: As in `index`.
        media_root: As in `index`.
        retrain: Whether to refit the unsupervised front ends even if they are stored.
    """
    options = with_encoder(options, encoder)
    load_settings(options)
    label_rows = read_labels(labels)
    video_source = open_source(
        source,
        excluded_directory=Location.parse(workspace).resolve_symlinks(),
        media_root=media_root,
        only=only,
        exclude=exclude,
    )
    with start_run("run", workspace, options, create=True) as run_context:
        run_context.cluster.check_ranks()
        index_counts, _ = index_source(run_context, video_source, IndexOptions())
        partial_result: PartialPipelineResult = {
            **run_context.record_result({"index": index_counts}),
            "index": index_counts,
        }
        check_failures(index_counts, run_context.settings.index, partial_result)
        training_result = fit_model(run_context, bind_labels(run_context.workspace, label_rows), retrain=retrain)
        model = publish_model(run_context, training_result)
        metrics = evaluate_model(run_context, training_result)
        score_counts = score_index(run_context)
        run_result = run_context.record_result({"index": index_counts, **model, **metrics, "score": score_counts})
        return {**run_result, "index": index_counts, **model, **metrics, "score": score_counts}
