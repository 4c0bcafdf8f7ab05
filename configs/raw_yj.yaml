# A learned Yeo-Johnson transform, on 12-bit counts.
_BASE_: base_paper.yaml
MODEL:
  FRONTEND: {NAME: yeo_johnson, INPUT_SCALE: 4095.0}
OUTPUT_DIR: runs/raw_yj
