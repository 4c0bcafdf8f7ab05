# The practical recipe: start from COCO, keep the head's rows for classes of the same name.
_BASE_: coco.yaml
MODEL:
  FRONTEND: {LR_FACTOR: 0.1}
INPUT:
  MIN_SIZE_TRAIN: [320, 352, 384, 416, 448, 480]
  MAX_SIZE_TRAIN: 800
  MIN_SIZE_TEST: 400
  MAX_SIZE_TEST: 667
  RAW:
    RELIGHT: {PROBABILITY: 0.5}
SOLVER:
  IMS_PER_BATCH: 8
  BASE_LR: 0.005
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 200
  MAX_ITER: 4000
  CHECKPOINT_PERIOD: 1000
  AMP: {ENABLED: True}  # on a GPU only
TEST:
  EVAL_PERIOD: 1000
OUTPUT_DIR: runs/finetune
