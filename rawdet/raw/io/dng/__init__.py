"""DNG tags, corrections and opcodes that LibRaw does not apply, and a DNG writer."""
