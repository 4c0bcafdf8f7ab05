# The baseline: the same downsampled mosaic through LibRaw's default processing.
_BASE_: base_paper.yaml
MODEL:
  PIXEL_MEAN: [126.398, 108.167, 83.467]
  PIXEL_STD: [68.696, 62.867, 60.831]
INPUT:
  RAW: {AS_SHOT_BALANCE: False}
OUTPUT_DIR: runs/rgb
