"""The report of `rawdet compare`."""
