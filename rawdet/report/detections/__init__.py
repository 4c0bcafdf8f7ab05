"""Outputs of `rawdet detect` for other programs: CSV rows, crops and XMP sidecars."""
