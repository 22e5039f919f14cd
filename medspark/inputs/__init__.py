"""Readers of user input: video sources, labels and tables."""
