"""The entry point of the embedded Spark's Python daemon: `pyspark.daemon`, with a faster import path."""

import runpy
import sys

from medspark.core.startup import remove_spark_archives

if __name__ == "__main__":
    sys.path[:] = remove_spark_archives(sys.path)
    sys.path_importer_cache.clear()
    runpy.run_module("pyspark.daemon", run_name="__main__", alter_sys=True)
