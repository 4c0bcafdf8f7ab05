"""Pixel statistics that estimate a mosaic file's format, or test its sensor config."""
