"""Public RAW datasets, read in the layout of their authors' downloads."""
