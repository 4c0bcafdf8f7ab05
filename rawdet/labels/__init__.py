"""Convert COCO, VOC and YOLO labels to dataset records, and locate them in the sensor frame."""
