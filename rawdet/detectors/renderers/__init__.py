"""Front-ends that run apart from the network, and convert a frame to an 8-bit RGB image."""
