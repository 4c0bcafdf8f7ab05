# Train only a front-end, with the COCO D-FINE-N frozen: the comparison in docs/accuracy.md.
_BASE_: frozen_detr.yaml
MODEL:
  WEIGHTS: hf://ustc-community/dfine-nano-coco
INPUT:
  MIN_SIZE_TRAIN: [640]  # D-FINE-N loses most of its AP at the sizes of frozen_detr.yaml
  MAX_SIZE_TRAIN: 4096  # the input is square, so a limit on the long edge would only shrink it
  MIN_SIZE_TEST: 640
  MAX_SIZE_TEST: 4096
SOLVER:
  IMS_PER_BATCH: 1
  MAX_ITER: 120
OUTPUT_DIR: runs/frozen_dfine
