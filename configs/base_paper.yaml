# The recipe of "Raw or Cooked?". docs/paper.md lists the settings that the paper omits.
_BASE_: base_fpn.yaml
MODEL:
  WEIGHTS: ""
  BACKBONE: {FREEZE_AT: 0}
  PIXEL_MEAN: [0.0, 0.0, 0.0]
  PIXEL_STD: [1.0, 1.0, 1.0]
  FRONTEND: {RESCALE: False}
  ROI_HEADS: {NUM_CLASSES: 3, BATCH_SIZE_PER_IMAGE: 512}
INPUT:
  FORMAT: RGB
  RAW: {DOWNSAMPLE: 5}
  MIN_SIZE_TRAIN: [0]  # no resize
  MIN_SIZE_TEST: 0
  RANDOM_FLIP: none
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.0003
  WARMUP_ITERS: 5000
  WARMUP_FACTOR: 0.001
  STEPS: [105000]
  MAX_ITER: 150000
  # Not in the paper. Training from scratch on unnormalized counts can diverge without it.
  CLIP_GRADIENTS: {ENABLED: True, CLIP_TYPE: norm, CLIP_VALUE: 10.0}
TEST:
  EVAL_PERIOD: 5000
