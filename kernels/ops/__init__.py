"""The operations, each with its one autograd rule."""
