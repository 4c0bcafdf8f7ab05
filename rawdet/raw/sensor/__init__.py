"""Sensor configs: their keys, pixel formats, bit packings and companding curves."""
