# Train only a front-end, with the COCO DETR frozen.
_BASE_: detr.yaml
MODEL:
  FRONTEND: {FREEZE_DETECTOR: True, LR_FACTOR: 1.0, FIT_STEPS: 800}
INPUT:
  MIN_SIZE_TRAIN: [256]  # small, so that two cores can run a comparison
  MAX_SIZE_TRAIN: 427
  MIN_SIZE_TEST: 320
  MAX_SIZE_TEST: 533
  RAW:
    DOWNSAMPLE: 1  # every front-end gets the full-resolution mosaic, as LibRaw does
    RELIGHT: {PROBABILITY: 0.75, EV: [-7.0, 0.0], UNEVEN: 0.33}
SOLVER:
  BASE_LR: 0.01
  WARMUP_ITERS: 5
  MAX_ITER: 80
OUTPUT_DIR: runs/frozen_detr
