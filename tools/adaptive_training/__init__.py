"""The stages of tools/train_adaptive.py."""
