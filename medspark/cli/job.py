"""The entry point of the spark-submit scripts in jobs/."""

import sys
from typing import NoReturn

from medspark.cli.entry import main
from medspark.cli.interrupts import exit_after_interrupt, handle_interrupts


def run_job(command: str) -> NoReturn:
    """Run `command` with the arguments in `sys.argv`, and exit."""
    try:
        with handle_interrupts(owns_process=True):
            from medspark.spark.session import start_in_cluster_mode

            # Start Spark first, because reading a large source or its labels can take minutes
            start_in_cluster_mode(f"medspark {command}")
    except KeyboardInterrupt:
        exit_after_interrupt()
    main([command, *sys.argv[1:]])
