"""The `elukit` namespace of torch's dispatcher."""

import torch

#: `define` and `impl` cost a few microseconds less for each call than `torch.library.custom_op`.
library = torch.library.Library("elukit", "DEF")
