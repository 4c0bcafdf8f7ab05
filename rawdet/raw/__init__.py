"""RAW data: decoding, Bayer geometry, noise estimation and caching. Does not import torch."""
