"""Feature extraction from audio waveforms."""
