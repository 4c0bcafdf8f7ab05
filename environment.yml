name: rawdet
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13  # the latest for which conda-forge builds Detectron2
  # The build is left open so that a machine with a GPU gets the CUDA one.
  - detectron2=0.6
  - setuptools<82  # Detectron2's model zoo imports pkg_resources
  - pip
