"""Evaluate a trained model: ranking metrics, occurrence metrics, and the examples in the report."""
