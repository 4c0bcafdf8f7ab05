# A learned gamma on the demosaiced frame, with values in [0, 1].
_BASE_: base_paper.yaml
MODEL:
  FRONTEND: {NAME: gamma, INPUT_SCALE: 1.0}
OUTPUT_DIR: runs/raw_gamma
