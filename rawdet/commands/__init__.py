"""The implementations of the commands. `rawdet.cli` parses their arguments."""
