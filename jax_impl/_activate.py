"""Argument validation, and dispatch to a cached jitted function.

All logic that depends on a shape or dtype runs at trace time, so a repeated call costs one cache
lookup and one jitted call.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, nn
from jax.typing import ArrayLike

from elukit import SELU_ALPHA, SELU_SCALE, _checks
from elukit._compiler.precision import PRECISIONS
from elukit._definition import ACTIVATIONS, Activation
from elukit._formula import Formula, ScalarParams, get_formula

from . import _arguments, _dtypes, _jet_compat_patch, _legacy_jax, _native
from ._evaluate import Implementation, OpSpec, evaluate

#: A softplus threshold without effect: above it, log(1 + exp(z)) rounds to z.
NO_THRESHOLD = 800.0
#: The default parameter values. They are compiled in, which saves a transfer per eager call.
_DEFAULT_VALUES = frozenset({None, 1.0, 0.01, SELU_ALPHA, SELU_SCALE, 0.5, -1e-6, NO_THRESHOLD})
#: The cache key's placeholder for a tensor parameter.
_TENSOR_PARAM = object()
_NATIVE_ELU = _native.NN.elu


class _StaticCall(NamedTuple):
    """The static arguments of a call: all except the arrays and the scalar parameters' values."""

    activation: Activation
    axis: int
    #: The names of the tensor parameters.
    tensor_param_names: tuple[str, ...]
    #: The dtypes of the parameters that are NumPy scalars, which are not weakly typed.
    scalar_dtypes: tuple[np.dtype, ...]


def activate(
    key: str,
    x: ArrayLike,
    parameters: tuple[Any, ...],
    bias: ArrayLike | None,
    residual: ArrayLike | None,
    axis: int,
) -> Array:
    """Validate the arguments, and return the activation `key` of x + bias + residual."""
    # The identity test avoids a function call, whose cost is measurable in a small eager call.
    is_onnx_tracing = nn.elu is not _NATIVE_ELU and _native.is_onnx_tracing()
    try:
        return _get_cached_function(key, is_onnx_tracing, axis, *parameters)(x, bias, residual)
    except (TypeError, ValueError):
        # A tensor parameter is unhashable, or `jit` rejected an argument. The slow path converts
        # the argument or raises a specific error. Its last line raises any other error again.
        pass

    activation = ACTIVATIONS[key]
    name, cache_params, tensor_params = activation.name, list[Any](), []
    has_no_addends = bias is None and residual is None
    if key in _native.COMPLEX_KEYS and has_no_addends and np.iscomplexobj(x):
        return _native.call_function(key, jnp.asarray(x), ())
    if not (isinstance(x, Array) and has_no_addends and type(axis) is int):
        x, bias, residual = _check_operands(name, x, bias, residual)
        _arguments.normalize_static_axis(name, "axis", axis, np.shape(x))
    for argument, value in zip(activation.parameters, parameters, strict=True):
        if isinstance(value, Array) or not _arguments.is_static_scalar(value):
            tensor_params.append(_arguments.check_real(name, argument, value))
            cache_params.append(_TENSOR_PARAM)
        else:
            activation.check_parameter(argument, value)
            cache_params.append(value)
    function = _get_cached_function(key, is_onnx_tracing, int(axis), *cache_params)
    return function(x, bias, residual, *tensor_params)


@lru_cache(maxsize=1024, typed=True)
def _get_cached_function(
    key: str, is_onnx_tracing: bool, axis: int, *parameters: Any
) -> Callable[..., Array]:
    """Return a function of x, the bias, the residual and the tensor parameters."""
    if type(axis) is not int:
        raise TypeError("axis must be an int on the fast path")
    activation = ACTIVATIONS[key]
    params = dict(zip(activation.parameters, parameters, strict=True))
    scalar_params = tuple(
        None if v is _TENSOR_PARAM else activation.check_parameter(name, v)
        for name, v in params.items()
    )
    tensor_param_names = tuple(name for name, value in params.items() if value is _TENSOR_PARAM)
    scalar_dtypes = tuple(value.dtype for value in parameters if isinstance(value, np.generic))
    call = _StaticCall(activation, axis, tensor_param_names, scalar_dtypes)
    if is_onnx_tracing:  # jax2onnx's primitives must not remain in a jit cache.
        return partial(_run_with_constants, call, scalar_params)
    formula, scalars = get_formula(key, scalar_params, "float64")
    needs_dtype = any(
        PRECISIONS["float32"].max_finite < abs(scalar) < math.inf for scalar in scalars
    )
    if needs_dtype or _DEFAULT_VALUES.issuperset(scalar_params):
        return _get_jitted_function(_run_with_constants, call, scalar_params)
    # The scalars are traced arguments, so a new α compiles nothing.
    return partial(_get_jitted_function(_run_with_scalars, call, formula), scalars)


@cache
def _get_jitted_function(
    function: Callable[..., Array], call: _StaticCall, static_argument: Any
) -> Callable[..., Array]:
    def run(*arguments: Any) -> Array:
        return function(call, static_argument, *arguments)

    run.__name__ = _jet_compat_patch.ACTIVATION_PREFIX + call.activation.name
    return jax.jit(run)


def _run_with_constants(call: _StaticCall, scalar_params: ScalarParams, *arguments: Any) -> Array:
    """Evaluate the activation with `scalar_params` as compile-time constants."""
    key, (arguments, out_type) = call.activation.key, _check_and_infer_type(call, *arguments)
    if _native.is_selected() and key in _native.FUNCTIONS and not call.tensor_param_names:
        z = _compute_preactivation(call, out_type.dtype, *arguments)
        y = _native.call_function(key, z, scalar_params)
        return _dtypes.convert_to_type(y, out_type, arguments[0])
    compute_dtype = _dtypes.get_compute_dtype(out_type.dtype)
    formula, scalars = get_formula(key, scalar_params, compute_dtype.__name__)
    return _evaluate_formula(call, formula, scalars, arguments, out_type)


def _run_with_scalars(call: _StaticCall, formula: Formula, scalars: Any, *arguments: Any) -> Array:
    """Evaluate the activation with the formula's "number" leaves as the traced `scalars`."""
    return _evaluate_formula(call, formula, scalars, *_check_and_infer_type(call, *arguments))


def _evaluate_formula(
    call: _StaticCall,
    formula: Formula,
    scalars: Any,
    arguments: Any,
    out_type: _dtypes.ResultType,
) -> Array:
    x, bias, residual, *tensor_params = arguments
    compute_dtype = _dtypes.get_compute_dtype(out_type.dtype)
    z = _compute_preactivation(call, compute_dtype, x, bias, residual)
    params = {
        name: jnp.asarray(array, compute_dtype)
        for name, array in zip(call.tensor_param_names, tensor_params, strict=True)
    }
    aligned = _arguments.align_tensor_params(call.activation.name, params, z.shape, call.axis)
    shape = jnp.broadcast_shapes(z.shape, *(array.shape for array in aligned))
    if shape != z.shape:
        z = jnp.broadcast_to(z, shape)
    implementation = _select_implementation()
    spec = OpSpec(formula, out_type.dtype, bias is None and residual is None, implementation)
    y = evaluate(spec, [z, *aligned], [jnp.asarray(scalar, compute_dtype) for scalar in scalars])
    return _dtypes.convert_to_type(y, out_type, x)


def _select_implementation() -> Implementation:
    if _native.is_selected():
        return "native"
    return "pallas" if _legacy_jax.is_in_pallas_kernel() else "xla"


def _check_operands(name: str, x: Any, bias: Any, residual: Any) -> tuple[Any, Any, Any]:
    """Return `x`, `bias` and `residual`, or raise unless they are real."""
    return (
        _arguments.check_real(name, "x", x),
        None if bias is None else _arguments.check_real(name, "bias", bias),
        None if residual is None else _arguments.check_real(name, "residual", residual),
    )


def _check_and_infer_type(
    call: _StaticCall, x: Any, bias: Any, residual: Any, *tensor_params: Any
) -> tuple[Any, _dtypes.ResultType]:
    """Return the validated operands and tensor parameters, and the result's type."""
    x, bias, residual = _check_operands(call.activation.name, x, bias, residual)
    other_operands = [bias, *tensor_params, *(np.zeros((), dtype) for dtype in call.scalar_dtypes)]
    out_type = _dtypes.infer_result_type(x, residual, other_operands, call.activation.key)
    return (x, bias, residual, *tensor_params), out_type


def _compute_preactivation(
    call: _StaticCall, dtype: Any, x: Any, bias: Any, residual: Any
) -> Array:
    """Check the shapes, and return x + bias + residual in `dtype`."""
    name, z = call.activation.name, jnp.asarray(x, dtype)
    _checks.normalize_channel_axis(name, "axis", call.axis, z.shape)
    if bias is not None:
        bias = jnp.asarray(bias, dtype)
        _checks.check_broadcast_operand(name, "bias", bias.shape, "axis", call.axis, z.shape)
        z += _arguments.expand_along_axis(bias, call.axis, z.ndim) if z.ndim else bias[0]
    if residual is not None:
        _checks.check_residual(name, np.shape(residual), z.shape)
        z += jnp.asarray(residual, dtype)
    return z
