"""The features of the moment index: one short vector per second of audio, and class scores over time."""
