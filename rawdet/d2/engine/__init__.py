"""The trainer, its hooks and the predictor."""
