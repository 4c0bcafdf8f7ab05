"""Saving and loading checkpoints and pretrained weights without executing code."""
