"""The command-line interface: options, dispatch and output formatting."""

from medspark.cli.entry import main

__all__ = ["main"]
