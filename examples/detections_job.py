"""Detect events in a DataFrame of paths, and join the detections to the input columns.

    spark-submit examples/detections_job.py UPLOADS WORKSPACE OUT [MODEL_FILE]

UPLOADS is Parquet with `upload_id`, `path` and any other columns, and a few rows that have an `event`. With a
MODEL_FILE from `medspark save-model`, nothing is trained or stored, and WORKSPACE is not used. That mode requires
pandas, because PySpark's `mapInArrow` does.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

import medspark

HITS_SCHEMA = (
    "id string, uri string, event string, score double, start_s double, end_s double, detected boolean, model string"
)


def detect_with_workspace(spark: SparkSession, uploads: DataFrame, workspace: str, **options: Any) -> DataFrame:
    """Index the new videos, train on the rows that have an event, and return the detected occurrences."""
    videos = uploads.select(sql.col("upload_id").alias("id"), "path", "event")
    medspark.index(videos, workspace)
    medspark.train(workspace, labels=videos.where(sql.col("event").isNotNull()), **options)
    medspark.score(workspace)
    return medspark.occurrences_frame(spark, workspace, detected=True)


def detect_with_model_file(spark: SparkSession, uploads: DataFrame, model_file: str) -> DataFrame:
    """Return the detected occurrences. Each task decodes and scores the files of its own rows."""
    model = spark.sparkContext.broadcast(medspark.load_model(model_file))

    def detect_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for row in (row for batch in batches for row in batch.to_pylist()):
            try:
                hits = model.value.detect(row["path"], occurrences=True, detected=True)
            except medspark.NoSoundError as error:  # The file is corrupt, or has no audio.
                print(error, file=sys.stderr)
                continue
            yield from hits.set_column(0, "id", pa.repeat(row["id"], len(hits))).to_batches()

    # A table of paths is small, so without repartitioning one task would decode every file.
    videos = uploads.select(sql.col("upload_id").alias("id"), "path")
    return videos.repartition(2 * spark.sparkContext.defaultParallelism).mapInArrow(detect_batches, HITS_SCHEMA)


def join_uploads(uploads: DataFrame, hits: DataFrame) -> DataFrame:
    """Join each detection to the columns of its upload."""
    detections = hits.select(
        sql.col("id").alias("upload_id"), sql.col("event").alias("heard"), "score", "start_s", "end_s"
    )
    return uploads.join(detections, "upload_id", "inner")


def main(uploads_path: str, workspace: str, output_path: str, model_file: str | None = None) -> None:
    spark = SparkSession.builder.appName("detections").getOrCreate()
    uploads = spark.read.parquet(uploads_path).withColumn("upload_id", sql.col("upload_id").cast("string"))
    hits = (
        detect_with_model_file(spark, uploads, model_file)
        if model_file
        else detect_with_workspace(spark, uploads, workspace)
    )
    join_uploads(uploads, hits).write.parquet(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
