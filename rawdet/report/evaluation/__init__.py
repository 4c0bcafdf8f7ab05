"""The report of `rawdet eval`."""
