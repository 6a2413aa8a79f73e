"""An invalid argument raises an error that names it, and `ek.backend` never falls back."""

import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from dispatch_overrides import override_thresholds, record_kernel_calls
from torch.testing import assert_close

import elukit.torch as ek

pytestmark = pytest.mark.usefixtures("size")

INVALID_CALLS = [
    ("elu", {"input": [1.0]}, TypeError, "input must be a Tensor, got list"),
    (
        "elu",
        {"input": torch.ones(2, dtype=torch.int64)},
        TypeError,
        "input must be .* got torch.int64",
    ),
    ("elu", {"bias": 1.0}, TypeError, "bias must be a Tensor, got float"),
    ("elu", {"bias": torch.ones(3, dtype=torch.int32)}, TypeError, "bias .* torch.int32"),
    ("elu", {"bias": torch.ones(2)}, ValueError, r"bias has shape \(2,\).*needs \(3,\)"),
    ("elu", {"bias": torch.ones(1, 3)}, ValueError, r"bias has shape \(1, 3\)"),
    (
        "elu",
        {"bias": torch.ones(3, device="meta")},
        ValueError,
        "bias is on meta, but input is on cpu",
    ),
    ("elu", {"residual": torch.ones(3)}, ValueError, r"residual has shape \(3,\).*\(2, 3\)"),
    ("elu", {"residual": torch.ones(2, 3).double()}, TypeError, "float32 .*residual.*float64"),
    ("elu", {"dim": 2}, IndexError, r"dim=2 .* \(2, 3\)"),
    ("elu", {"dim": 0.5}, TypeError, "dim must be an integer, got 0.5"),
    ("elu", {"alpha": float("nan")}, ValueError, "alpha must be finite, got nan"),
    ("elu", {"alpha": -float("inf")}, ValueError, "alpha must be finite"),
    ("elu", {"alpha": 10**400}, ValueError, "alpha must be finite, got 1000"),
    ("elu", {"alpha": 1e39}, ValueError, "overflows float32"),
    ("elu", {"alpha": "1"}, TypeError, "alpha must be a number"),
    ("elu", {"alpha": torch.ones(2)}, ValueError, r"alpha has shape \(2,\)"),
    ("celu", {"alpha": 0}, ValueError, "alpha must not be 0"),
    ("pelu", {"a": 1, "b": -1}, ValueError, "b must be positive, got -1"),
    ("prelu", {"weight": torch.ones(2)}, ValueError, r"weight has shape \(2,\).*dim=1"),
]


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"), INVALID_CALLS, ids=[c[3] for c in INVALID_CALLS]
)
def test_an_invalid_argument_raises_before_any_write(name, arguments, error, message):
    x = torch.full((2, 3), -1.0)
    with pytest.raises(error, match=message):
        getattr(ek, name)(**{"input": x, "inplace": True, **arguments})
    assert (x == -1).all()


@pytest.mark.parametrize("alpha", [2, np.float32(2), np.float64(2), np.int64(2), torch.tensor(2.0)])
def test_a_parameter_accepts_any_scalar_type(alpha):
    x = torch.randn(5)
    assert_close(ek.elu(x, alpha, dim=np.int64(0)), F.elu(x, 2.0))


@pytest.mark.parametrize("shape", [(), (4,), (2, 4), (2, 4, 3)])
def test_prelu_accepts_the_same_shapes_as_torch(shape):
    x = torch.randn(shape)
    for weight in (torch.rand(1), torch.rand(()), torch.rand(4 if len(shape) > 1 else 1)):
        assert torch.equal(ek.prelu(x, weight), F.prelu(x, weight))


NATIVE_ARGUMENTS = {
    "elu": {"alpha": 0.5, "inplace": False},
    "selu": {"inplace": False},
    "celu": {"alpha": 0.5, "inplace": False},
    "leaky_relu": {"negative_slope": 0.2, "inplace": False},
    "prelu": {"weight": torch.tensor([0.2])},
}
TENSOR_CONVERSIONS = {
    "dense": lambda x: x,
    "parameter": torch.nn.Parameter,
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.05, 128, torch.quint8),
    "jagged": lambda x: torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged),
    "sparse": torch.Tensor.to_sparse,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tensor_type", TENSOR_CONVERSIONS)
@pytest.mark.parametrize("name", NATIVE_ARGUMENTS)
def test_keywords_and_special_tensors_match_the_native_function(name, tensor_type):
    x = TENSOR_CONVERSIONS[tensor_type](torch.randn(3, 4))

    def get_output_or_error(library):
        try:
            y = getattr(library, name)(input=x, **NATIVE_ARGUMENTS[name])
        except RuntimeError as error:
            return str(error)
        return y.values() if y.is_nested else y.dequantize() if y.is_quantized else y

    actual, expected = get_output_or_error(ek), get_output_or_error(F)
    assert actual == expected if isinstance(expected, str) else torch.allclose(actual, expected)


def test_a_forced_backend_raises_rather_than_falling_back():
    x = torch.randn(2, 3)
    with ek.backend("numba"):
        with pytest.raises(RuntimeError, match="numba back end cannot run: it supports only base"):
            torch.func.functionalize(ek.elu)(x)
        with pytest.raises(RuntimeError, match="numba back end"):
            ek.elu(x.to("meta"))
    assert_close(torch.func.functionalize(ek.elu)(x), F.elu(x))
    with pytest.raises(ValueError, match="'cuda'"), ek.backend("cuda"):
        pass


def test_a_forced_backend_is_thread_local():
    def call_elu():
        ek.elu(torch.ones(2))

    with override_thresholds("large"), record_kernel_calls() as calls, ek.backend("torch"):
        call_elu()
        assert not calls
        thread = threading.Thread(target=call_elu)
        thread.start()
        thread.join()
    assert len(calls) == 1
