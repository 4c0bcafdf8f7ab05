# Night Object Detection, both cameras together. datasets/README.md gives the layout.
_BASE_: finetune.yaml
DATASETS:
  TRAIN: [nod_nikon_train, nod_sony_train]
  TEST: [nod_nikon_val, nod_sony_val]
INPUT:
  RAW:
    RELIGHT: {EV: [-2.0, 0.0]}  # the frames are dark already
SOLVER:
  MAX_ITER: 10000
OUTPUT_DIR: runs/nod
