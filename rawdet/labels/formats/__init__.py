"""Readers and writers for the COCO, VOC and YOLO label formats."""
