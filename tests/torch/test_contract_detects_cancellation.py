"""The contract check rejects an ELU whose value or derivative suffers from cancellation."""

import pytest
import torch
from arrays import DTYPES
from checks import check_value_and_derivative
from torch_backends import Torch


class InaccurateELU(Torch):
    """Computes the value as exp(x) - 1, or the derivative as y + alpha."""

    def call(self, function, x, dim):
        z = x.float()
        negative_part = torch.where(z > 0, 0.0, z)
        # Autograd computes expm1's derivative from its output, as y + 1.
        negative_branch = (
            negative_part.exp() - 1 if self.name == "exp(x) - 1" else negative_part.expm1()
        )
        return torch.where(z > 0, z, negative_branch).to(x.dtype)


@pytest.mark.parametrize("dtype", DTYPES[1:3])
@pytest.mark.parametrize(
    ("formula", "quantity"), [("exp(x) - 1", "value"), ("y + alpha", "derivative")]
)
def test_the_contract_check_rejects_a_formula_that_cancels(formula, quantity, dtype):
    with pytest.raises(AssertionError, match=f"elu {quantity} in {dtype}"):
        check_value_and_derivative(InaccurateELU(formula), "elu", {}, dtype)
