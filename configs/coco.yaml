# The model zoo's COCO detector, unchanged, with the `adaptive` front-end: `--model coco`.
_BASE_: base_fpn.yaml
MODEL:
  WEIGHTS: detectron2://COCO-Detection/faster_rcnn_R_50_FPN_3x/137849458/model_final_280758.pkl
  FRONTEND: {NAME: adaptive}
OUTPUT_DIR: runs/coco
