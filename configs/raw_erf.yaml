# A learned error-function (erf) curve, on values in [0, 1].
_BASE_: base_paper.yaml
MODEL:
  FRONTEND: {NAME: erf, INPUT_SCALE: 1.0}
OUTPUT_DIR: runs/raw_erf
