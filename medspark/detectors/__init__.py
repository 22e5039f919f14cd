"""The detectors, behind one protocol and one registry."""
