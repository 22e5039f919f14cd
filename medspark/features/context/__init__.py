"""Features with temporal context, shared by the detectors and the moment index."""

VERSION = 1
"""Increase it with any change to the values that this package computes.

`index` then rebuilds the moment index, and `train` refits the detectors that read these features.
"""
