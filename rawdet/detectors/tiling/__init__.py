"""Tiled inference: a detector that runs another on the tiles of an image pyramid."""
