"""Dataset registration, the dataset mapper, augmentation and the training loader."""
