"""TorchScript, stored-format migration, and the two patches of torch's classes."""
