"""Image datasets, and their augmentation."""
