"""Camera RAW files, decoded by LibRaw."""
