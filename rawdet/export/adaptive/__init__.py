"""Generation of the `adaptive` front-end's ONNX graphs, which ship with the package."""
