"""Shared foundations: file locations, hashing, array types, progress reporting and exceptions."""
