"""The `Detector` interface and its implementations. No module here imports Detectron2."""
