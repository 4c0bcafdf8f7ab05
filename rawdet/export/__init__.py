"""Exporting a detector as an ONNX file, or a curve front-end as a lookup table."""
