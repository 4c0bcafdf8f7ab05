"""Annotated images, videos, tables, plots and Markdown reports."""
