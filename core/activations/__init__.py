"""The built-in activations, one module per family. Importing adds them to `ACTIVATIONS`."""

from . import exponential, linear, smooth

__all__ = ["exponential", "linear", "smooth"]
