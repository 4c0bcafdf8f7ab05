"""Shared utilities: errors, atomic file I/O, output directories, hashing and concurrency."""
