"""Multiple-instance learning: networks that score each segment, and learn from labels of whole videos."""
