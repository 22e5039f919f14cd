"""A linear model on short windows of audio, which learns from very few examples."""
