"""Traceable forms of each supported architecture."""
