"""Export hits to files for other programs."""
