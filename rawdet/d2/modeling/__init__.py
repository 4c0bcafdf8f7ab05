"""Meta-architectures, and the attachment of a front-end to a Detectron2 model."""
