"""Mosaic files, which require a sensor config: dumps, NumPy, TIFF, PNG and PGM."""
