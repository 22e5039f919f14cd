"""Readers of the published files of public datasets."""
