"""Temporal merging: motion-compensated averaging of a sequence's frames, in the RAW domain."""
