"""Simulated RAW: cameras, exposure, illumination, sensor defects and synthetic scenes."""
