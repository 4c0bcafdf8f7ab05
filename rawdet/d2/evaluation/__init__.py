"""Wrappers around Detectron2's `COCOEvaluator`."""
