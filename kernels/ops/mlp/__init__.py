"""Linear layers and their activations as one operation."""
