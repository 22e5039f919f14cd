"""Decode the audio of a media file to a mono waveform."""
