# For `rawdet demo`: a small detector trained from scratch, so that nothing is downloaded.
_BASE_: quick.yaml
MODEL:
  WEIGHTS: ""
  BACKBONE: {NAME: build_resnet_backbone}
  RESNETS: {STEM_OUT_CHANNELS: 32, OUT_FEATURES: [res3]}
  ANCHOR_GENERATOR: {SIZES: [[32, 48, 72]]}
  RPN: {IN_FEATURES: [res3], CONV_DIMS: [64]}
  ROI_HEADS: {IN_FEATURES: [res3], BATCH_SIZE_PER_IMAGE: 32, POSITIVE_FRACTION: 0.5}
  ROI_BOX_HEAD: {NUM_CONV: 1, POOLER_RESOLUTION: 5}
  FRONTEND: {LR_FACTOR: 1.0}
INPUT:
  RAW: {PATCH_SIZE: 160}
  MAX_SIZE_TEST: 288  # the size of the scenes
DATASETS:
  TRAIN: [scenes_train]
  TEST: [scenes_val]
SOLVER:
  BASE_LR: 0.0015
  BACKBONE_LR_FACTOR: 1.0
  MAX_ITER: 200
SEED: 0
OUTPUT_DIR: runs/demo
