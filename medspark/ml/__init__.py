"""Algorithms that the detectors share: sampling, clustering, training, folds, fusion and calibration."""
