"""Validates the providers' results before they are timed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from elukit.contract import error_and_bound, ulp_error
from elukit.reference import Floats, adjust_input_for_jax, evaluate

from .cases import Case
from .errors import CaseFailed
from .framework import Framework
from .timing import Call

#: The largest norm-wise relative error that rounding explains.
TOLERANCE = {"float16": 1e-2, "bfloat16": 5e-2, "float32": 1e-3, "float64": 1e-9}


def require_close(expected: Floats, actual: Floats, dtype: str) -> None:
    """Raise `CaseFailed` if elukit's `actual` output differs from the baseline's `expected` one."""
    error = np.sqrt(np.square(actual - expected).sum() / (np.square(expected).sum() or 1))
    if not error <= TOLERANCE[dtype]:  # NaN fails too.
        raise CaseFailed(f"the output differs from the baseline's by {error:.2g}")


def count_sampled_channels(case: Case) -> int:
    """Return how many channels to validate. Entire channels also allow validating reductions."""
    if case.param_mode == "scalar":
        return case.channel_count
    return min(case.channel_count, max(2, 2**17 * case.channel_count // case.numel))


class Reference:
    """The float64 results of `call` on a sample of its channels."""

    def __init__(self, framework: Framework, case: Case, dtype: str, call: Call) -> None:
        self.framework, self.case, self.dtype = framework, case, dtype
        channels = np.linspace(0, case.channel_count - 1, count_sampled_channels(case))
        self.channels = channels.round().astype(int)
        self.x_index = len(call.arguments) - len(case.operand_names)  # 1 if a gradient precedes x.
        samples = [self._sample_channels(argument) for argument in call.arguments]
        operands = dict(zip(case.operand_names, samples[self.x_index :], strict=True))
        self.x = operands["x"]
        compute_dtype = np.float64 if dtype == "float64" else np.float32
        addends = [operands.pop(name) for name in ("x", "bias", "residual") if name in operands]
        self.preact = sum(addend.astype(compute_dtype) for addend in addends)
        self.params: dict[str, Any] = {**case.scalar_params, **operands}
        value, derivative, param_derivatives = self._evaluate_activation()
        #: The expected value and gradients. A gradient that is a reduction is stored unreduced.
        self.expected = [value]
        if self.x_index:
            self.expected += [
                samples[0] * (param_derivatives[name] if name in operands else derivative)
                for name in case.operand_names
            ]

    def compare_results(self, results: Sequence[Any], check_contract: bool) -> tuple[bool, float]:
        """Return whether all results are correct, and the maximum ulp error of dx, or else of y."""
        if tuple(results[0].shape) != self.case.shape:
            raise ValueError(f"the result has shape {tuple(results[0].shape)}")
        samples = [self._sample_channels(result) for result in results]
        is_correct = all(self._is_close(*pair) for pair in zip(samples, self.expected, strict=True))
        if check_contract and not self.case.definition:
            error, bound = error_and_bound(
                self.case.function_name, "value", self.preact, samples[0], self.dtype, **self.params
            )
            is_correct &= bool((error <= bound).all())
        index = min(1, len(samples) - 1)
        return is_correct, float(ulp_error(samples[index], self.expected[index], self.dtype).max())

    def is_input_modified(self, call: Call) -> bool:
        return not np.array_equal(self._sample_channels(call.arguments[self.x_index]), self.x)

    def _evaluate_activation(self) -> tuple[Floats, Floats, dict[str, Floats]]:
        """Return the value, the derivative, and the derivative for each parameter."""
        framework, case = self.framework, self.case
        if not case.definition:
            name = case.function_name
            preact = (
                adjust_input_for_jax(name, self.preact) if framework.name == "jax" else self.preact
            )
            value, derivative, _, param_derivatives = evaluate(name, preact, **self.params)
            return value, derivative, param_derivatives
        # The reference of a user's activation is its decomposition into native float64 operators.
        case = replace(case, has_bias=False, has_residual=False, layout="")
        x, name = np.asarray(self.preact, np.float64), framework.baseline_names[0]
        with framework.enable_precision("float64"):
            calls = framework.create_calls(case, "float64", {"x": x}, np.ones_like(x), {name: None})
            value, derivative = map(framework.to_numpy, calls[name]())
        return value, derivative, {}

    def _sample_channels(self, array: Any) -> Floats:
        if array.ndim == 0:
            return self.framework.to_numpy(array)
        if array.ndim == 1:
            sample = self.framework.to_numpy(array, 0, self.channels)
            return sample.reshape(self.case.broadcast_shape)
        return self.framework.to_numpy(array, self.case.axis, self.channels)

    def _is_close(self, actual: Floats, unreduced: Floats) -> bool:
        expected = unreduced
        if actual.size < unreduced.size:
            axes = [i for i in range(unreduced.ndim) if i != self.case.axis or actual.ndim == 0]
            expected = unreduced.sum(tuple(axes)).reshape(actual.shape)
        # np.linalg.norm would leave BLAS threads spinning when the timing starts.
        squared_error = np.square(actual - expected).sum()
        return bool(squared_error <= TOLERANCE[self.dtype] ** 2 * np.square(unreduced).sum())
