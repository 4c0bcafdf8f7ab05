"""The stages of `rawdet detect`: inputs, the per-frame pipeline, result writers and the summary."""
