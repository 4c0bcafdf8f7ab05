"""Exported ONNX detectors and their runtimes."""
