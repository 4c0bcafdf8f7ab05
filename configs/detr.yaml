# Fine-tune a transformers detector on a dataset: `rawdet train DATASET`.
# The input sizes follow the model, and MAX_ITER and WARMUP_ITERS the dataset, unless you set them.
# For D-FINE, DEIMv2 and RT-DETR, BASE_LR and the two HUB factors are replaced: see docs/training.md.
VERSION: 2
MODEL:
  META_ARCHITECTURE: HubModel
  WEIGHTS: hf://facebook/detr-resnet-50
  FRONTEND: {NAME: adaptive, LR_FACTOR: 0.0}
  HUB: {FREEZE_BACKBONE: True, CLASS_LR_FACTOR: 30.0, KNOWN_LR_FACTOR: 0.3}
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: False
  NUM_WORKERS: 0
SOLVER:
  OPTIMIZER: AdamW
  IMS_PER_BATCH: 2
  BASE_LR: 0.00003
  BACKBONE_LR_FACTOR: 0.3
  WEIGHT_DECAY: 0.0001
  CLIP_GRADIENTS: {ENABLED: True, CLIP_TYPE: full_model, CLIP_VALUE: 0.1}
  LR_SCHEDULER_NAME: WarmupCosineLR
  AMP: {ENABLED: True}
OUTPUT_DIR: runs/detr
