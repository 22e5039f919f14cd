"""Compare k-means with MLlib, and UBM training with scikit-learn, on samples from overlapping Gaussians."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from timing import PeerComparison, time_call

from medspark.core.arrays import Array, Arrays
from medspark.core.hashing import hash_to_uint64, make_row_keys
from medspark.core.location import Location
from medspark.detectors.ivector import ubm
from medspark.detectors.ivector.detector import FRAME_WIDTH
from medspark.detectors.ivector.settings import UbmSettings
from medspark.ml.kmeans import find_nearest_centres, fit_kmeans
from medspark.ml.settings import KMeansSettings, TrainingSettings
from medspark.spark.cluster import Cluster
from medspark.spark.session import override_environment

BLOCK_COUNT, ITERATION_COUNT = 8, 20


@contextmanager
def start_warm_cluster(scratch_directory: Path) -> Iterator[Cluster]:
    """Yield a cluster whose workers can import the benchmarks and have loaded the numba kernels."""
    with closing(Cluster("benchmark", Location.parse(scratch_directory / "scratch"), TrainingSettings())) as cluster:
        # medspark's JVM options suit a JVM that only schedules. MLlib computes in it, so it needs the JIT compiler and
        # a larger heap.
        with override_environment({"_JAVA_OPTIONS": "-XX:TieredStopAtLevel=4 -Xms3g -Xmx6g"}):
            for file in Path(__file__).parent.glob("*.py"):
                cluster.context.addPyFile(str(file))
        fit_kmeans(
            cluster.create_dataset(range(BLOCK_COUNT), partial(generate_block, 1000, 4)).materialize_blocks(),
            1000,
            KMeansSettings(words=4),
            0,
        )
        yield cluster


def generate_block(row_count: int, dimension: int, block_index: int) -> Arrays:
    """Return one of the `BLOCK_COUNT` blocks of a (row_count, dimension) sample, with its row keys."""
    means, rng = np.random.default_rng(0).normal(0, 0.7, (300, dimension)), np.random.default_rng([1, block_index])
    rows = means[rng.integers(len(means), size=row_count // BLOCK_COUNT)] + rng.normal(
        0, 0.7, (row_count // BLOCK_COUNT, dimension)
    )
    return {"rows": rows.astype(np.float32), "keys": make_row_keys(hash_to_uint64(block_index), len(rows))}


def generate_all_rows(row_count: int, dimension: int) -> Array:
    return np.concatenate(
        [generate_block(row_count, dimension, block_index)["rows"] for block_index in range(BLOCK_COUNT)]
    )


def compare_codebook_training(scratch_directory: Path) -> Iterator[PeerComparison]:
    """Both implementations start from data that is cached in Spark, and run all iterations."""
    from pyspark.ml import clustering
    from pyspark.ml.linalg import Vectors
    from pyspark.sql import SparkSession
    from sklearn.cluster import KMeans

    with start_warm_cluster(scratch_directory) as cluster:
        session = SparkSession(cluster.context)
        for row_count, dimension, centroid_count in ((2_000_000, 10, 100), (20_000, 291, 1000)):
            make_block = partial(generate_block, row_count, dimension)
            settings = KMeansSettings(words=centroid_count, iterations=ITERATION_COUNT, tolerance=0)
            medspark_s, centres = time_call(
                fit_kmeans,
                cluster.create_dataset(range(BLOCK_COUNT), make_block).materialize_blocks(),
                row_count,
                settings,
                0,
            )
            vectors = (
                cluster.parallelize_items(range(BLOCK_COUNT))
                .map(make_block)
                .flatMap(lambda block: [(Vectors.dense(row),) for row in block["rows"]])
            )
            dataframe = session.createDataFrame(vectors, ["features"]).cache()
            dataframe.count()
            peer_s, _ = time_call(
                clustering.KMeans(k=centroid_count, maxIter=ITERATION_COUNT, tol=0, seed=0).fit, dataframe
            )
            dataframe.unpersist()
            rows = generate_all_rows(row_count, dimension)
            reference = (
                KMeans(centroid_count, n_init=1, max_iter=ITERATION_COUNT, tol=0, random_state=0)
                .fit(rows)
                .cluster_centers_
            )
            cost, reference_cost = (
                find_nearest_centres(rows, codebook)[1].sum(dtype=float) for codebook in (centres, reference)
            )
            stage = f"codebook, {row_count:,} × {dimension}, k = {centroid_count:,}"
            yield PeerComparison(
                stage=stage,
                peer="MLlib",
                peer_s=peer_s,
                medspark_s=medspark_s,
                agreement=f"cost {cost / reference_cost - 1:+.1%} on scikit-learn's",
            )


def compare_mixture_training(scratch_directory: Path) -> Iterator[PeerComparison]:
    from sklearn.mixture import GaussianMixture

    default_settings = UbmSettings()
    with start_warm_cluster(scratch_directory) as cluster, warnings.catch_warnings(action="ignore"):
        for row_count, component_count in ((default_settings.frames, default_settings.components), (1_000_000, 256)):
            blocks, rows = (
                cluster.create_dataset(
                    range(BLOCK_COUNT), partial(generate_block, row_count, FRAME_WIDTH)
                ).materialize_blocks(),
                generate_all_rows(row_count, FRAME_WIDTH),
            )
            initial_ubm = ubm.initialise_ubm(blocks, row_count, component_count, 0)
            medspark_s, fitted = time_call(ubm.fit_ubm, blocks, initial_ubm, default_settings.iterations)
            initial_parameters = {
                "weights_init": initial_ubm["weights"],
                "means_init": initial_ubm["means"],
                "precisions_init": 1 / initial_ubm["variances"],
            }
            model = GaussianMixture(
                component_count,
                covariance_type="diag",
                tol=0,
                reg_covar=ubm.VARIANCE_FLOOR,
                max_iter=default_settings.iterations,
                **{name: array.astype(np.float32) for name, array in initial_parameters.items()},
            )
            peer_s, _ = time_call(model.fit, rows)
            agreement = f"log-likelihood within {abs(fitted['log_likelihoods'][-1] - model.lower_bound_):.0e}"
            stage = f"UBM iteration, {row_count:,} frames, {component_count} Gaussians"
            # scikit-learn ends with one more expectation step.
            yield PeerComparison(
                stage=stage,
                peer="GaussianMixture",
                peer_s=peer_s / (default_settings.iterations + 1),
                medspark_s=medspark_s / default_settings.iterations,
                agreement=agreement,
            )
