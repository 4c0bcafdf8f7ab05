"""Label-free adaptation of a detector to low light, by feature distillation."""
