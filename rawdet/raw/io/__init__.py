"""Readers that decode camera files, mosaic files and sequences into `RawFrame` objects."""
