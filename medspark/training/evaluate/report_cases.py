"""Compute the timelines and the audio excerpts of the report's examples on the executors."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from medspark.audio.types import ExcerptRange
from medspark.core.location import Location
from medspark.decoding.client import encode_excerpt_in_worker
from medspark.evaluation.report import ExampleDetails, ReportExample
from medspark.inputs.settings import IndexSettings
from medspark.scoring.fused_model import FusedModel
from medspark.training.dataset import Dataset
from medspark.training.evaluate.evaluate import Evaluation
from medspark.training.reader import FeatureReader
from medspark.workspace.index_table import VideoFeatures

_EXCERPT_DURATION_S = 4


class _DetailsRequest(NamedTuple):
    report_example: ReportExample
    fold: int
    location: Location
    time_range: ExcerptRange


def build_example_details(
    reader: FeatureReader,
    dataset: Dataset,
    evaluation: Evaluation,
    report_examples: Sequence[ReportExample],
    index_settings: IndexSettings,
) -> dict[ReportExample, ExampleDetails]:
    """Return each example's timeline and audio excerpt, by rescoring it with the model that tested it."""
    test_set, details, requests = evaluation.test_set, {}, defaultdict(list)
    for report_example in report_examples:
        example = test_set.targets.examples[report_example.example_index]
        video = dataset.videos[example.id]
        location, fold = Location.parse(video["uri"]), int(test_set.folds[report_example.example_index])
        details[report_example] = ExampleDetails(video=str(location))
        if duration_s := video["duration_s"]:
            time_range = ExcerptRange(
                start_s=example.start_s, end_s=min(example.end_s or duration_s, duration_s), duration_s=duration_s
            )
            requests[example.id].append(_DetailsRequest(report_example, fold, location, time_range))
    if not requests:
        return details
    models = evaluation.models
    videos = reader.load_videos(
        next(iter(models.values())).columns, (dataset.videos[video_id] for video_id in requests)
    )
    for block in videos.map(partial(_build_block_details, models, requests, index_settings)).collect():
        details.update(block)
    return details


def _build_block_details(
    models: dict[int, FusedModel],
    requests: dict[str, list[_DetailsRequest]],
    index_settings: IndexSettings,
    videos: Iterable[VideoFeatures],
) -> dict[ReportExample, ExampleDetails]:
    details = {}
    for video in videos:
        for report_example, fold, location, time_range in requests[video.id]:
            first_s, last_s = time_range.start_s, time_range.end_s
            prediction = models[fold](video, last_s, start_s=first_s)
            start_s, end_s = (
                float(times[report_example.event_index]) for times in (prediction.start_s, prediction.end_s)
            )
            excerpt_start_s = max(
                first_s, min((start_s + end_s - _EXCERPT_DURATION_S) / 2, last_s - _EXCERPT_DURATION_S)
            )
            excerpt_range = time_range._replace(
                start_s=excerpt_start_s, end_s=min(excerpt_start_s + _EXCERPT_DURATION_S, last_s)
            )
            details[report_example] = ExampleDetails(
                video=str(location),
                first_s=first_s,
                last_s=last_s,
                start_s=start_s,
                end_s=end_s,
                timeline=prediction.timeline[:, report_example.event_index]
                - models[fold].default_calibrator.threshold_ratios[report_example.event_index],
                mp3=encode_excerpt_in_worker(location, excerpt_range, index_settings).result,
            )
    return details
