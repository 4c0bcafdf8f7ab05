# The unprocessed mosaic, in 12-bit counts.
_BASE_: base_paper.yaml
MODEL:
  FRONTEND: {NAME: identity, INPUT_SCALE: 4095.0}
OUTPUT_DIR: runs/raw_naive
