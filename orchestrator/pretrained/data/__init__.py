"""Text and images, prepared the way that a pretrained model was trained to see them."""
