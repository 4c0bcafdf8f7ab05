"""Detectors from the transformers library."""
