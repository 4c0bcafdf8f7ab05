"""Evaluate detectors: COCO-style AP, bootstrap confidence intervals and error analysis."""
