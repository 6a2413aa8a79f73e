"""An elementwise activation, with its bias and residual."""
