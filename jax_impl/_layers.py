"""The logic and the argument documentation shared by the Linen, NNX and Haiku layers."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from elukit import _checks, selu_parameters
from elukit._help import document_arguments
from elukit.activations.exponential import compute_stored_alphas

from . import _arguments, _dtypes, _mlp, dropout, functional

#: The lower bound of PELU's a and b in the forward pass.
PELU_FLOOR = 0.1

_LECUN_NORMAL = jax.nn.initializers.lecun_normal()

document_layer = document_arguments(
    {
        "a_init": "The initial a, at least 0.1. A stored v below 0.1 counts as 0.2 - v.",
        "activate_final": "Whether the last layer is followed by the activation too.",
        "activation": "A function of one array.",
        "alpha": "α. With `learn_alpha`, its initial value. In dropout, the preceding SELU's.",
        "alpha_n_init": "The initial αn, which must exceed `beta`.",
        "alpha_p_init": "The initial αp, which must be positive.",
        "axis": "The channel axis.",
        "b_init": "In PELU, the initial b, bounded as a is. In BiasELU, the bias initialiser.",
        "bias_init": "The bias initialiser.",
        "broadcast_dims": "The dimensions that share one mask.",
        "deterministic": "Whether dropout is disabled.",
        "dropout_rate": "The alpha dropout probability after each activation.",
        "dtype": "The result's dtype.",
        "features": "An MLP's layer sizes, or the channel count. None means scalar parameters.",
        "in_features": "The input width.",
        "kernel_init": "The weight initialiser.",
        "learn_alpha": "Whether α is learned, with one value per channel.",
        "mean": "The mean to preserve.",
        "negative_slope_init": "The initial `negative_slope`.",
        "output_sizes": "The layer sizes.",
        "param_dtype": "The parameters' dtype.",
        "rate": "The probability of dropping a unit.",
        "rngs": "The source of random keys.",
        "scale": "The preceding SELU's λ. Give both `alpha` and `scale`, or neither.",
        "use_bias": "Whether each layer has a bias.",
        "var": "The variance to preserve.",
    },
    parameter="a number",
    default="As in the base class.",
)


def cast_input(name: str, x: ArrayLike, dtype: DTypeLike | None = None) -> Array:
    """Return x in a layer's `dtype`: by default its own, promoted to floating point."""
    x = _arguments.convert_to_real_array(name, "x", x)
    return x.astype(_dtypes.infer_result_type(x).dtype if dtype is None else dtype)


def get_channel_count(name: str, x: Array, axis: int) -> int:
    """Return the length of x along `axis`."""
    axis = _arguments.normalize_static_axis(name, "axis", axis, x.shape)
    return x.shape[axis] if x.ndim else 1


def check_feature_count(name: str, argument: str, value: Any) -> int:
    """Return a number of features, or raise unless it is a positive integer."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name}: {argument} must be an integer, got {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name}: {argument} must be positive, got {value}")
    return int(value)


class ParamSpec(NamedTuple):
    """The name, shape and constant initial value of a learned parameter."""

    name: str
    shape: tuple[int, ...]
    initial_value: float

    def create_array(self, dtype: DTypeLike) -> Array:
        return jnp.full(self.shape, self.initial_value, dtype)


def describe_elu_alpha(shape: tuple[int, ...], alpha: float) -> ParamSpec:
    """Validate `alpha`, and return BiasELU's learned α."""
    return ParamSpec("alpha", shape, _checks.check_number("BiasELU", "alpha", alpha))


def describe_pelu_params(features: int | None, a_init: float, b_init: float) -> list[ParamSpec]:
    """Validate PELU's arguments, and return its `a` and `b`."""
    shape, specs = _get_param_shape("PELU", features), []
    for name, value in (("a", a_init), ("b", b_init)):
        value = _checks.check_number("PELU", f"{name}_init", value)
        if value < PELU_FLOOR:
            raise ValueError(f"PELU: {name}_init must be at least {PELU_FLOOR}, got {value}")
        specs.append(ParamSpec(name, shape, value))
    return specs


def describe_prelu_param(features: int | None, negative_slope_init: float) -> ParamSpec:
    """Validate PReLU's arguments, and return its `negative_slope`."""
    value = _checks.check_number("PReLU", "negative_slope_init", negative_slope_init)
    return ParamSpec("negative_slope", _get_param_shape("PReLU", features), value)


def describe_xielu_params(
    alpha_p_init: float, alpha_n_init: float, beta: float, eps: float
) -> list[ParamSpec]:
    """Validate XIELU's arguments, and return its `alpha_p` and `alpha_n`."""
    stored_p, stored_n = compute_stored_alphas(alpha_p_init, alpha_n_init, beta, eps)
    return [ParamSpec("alpha_p", (1,), stored_p), ParamSpec("alpha_n", (1,), stored_n)]


def _get_param_shape(name: str, features: int | None) -> tuple[int, ...]:
    return () if features is None else (check_feature_count(name, "features", features),)


def apply_pelu(x: Array, a: Array, b: Array, axis: int) -> Array:
    """Return PELU with `a` and `b` reflected at `PELU_FLOOR`.

    With a clamp, a stored value below the floor would get no gradient or, with a straight-through
    estimator, decrease without bound.
    """
    _check_features("PELU", x, a, axis)
    # Cast before comparing: 0.1 in float16 is below 0.1.
    a, b = (p.astype(_dtypes.get_compute_dtype(p.dtype)) for p in (a, b))
    a, b = (jnp.where(p >= PELU_FLOOR, p, 2 * PELU_FLOOR - p) for p in (a, b))
    return functional.pelu(x, a, b, axis=axis)


def apply_prelu(x: Array, negative_slope: Array, axis: int) -> Array:
    """Return PReLU, with `negative_slope` along `axis`."""
    _check_features("PReLU", x, negative_slope, axis)
    return functional.prelu(x, negative_slope, axis=axis)


def apply_xielu(layer: Any, x: Array, alpha_p: Array, alpha_n: Array) -> Array:
    """Return xIELU, given the stored parameters and the `layer`'s `beta` and `eps`."""
    params = (
        stored.astype(_dtypes.get_compute_dtype(stored.dtype)) for stored in (alpha_p, alpha_n)
    )
    alpha_p, excess = map(functional.softplus, params)
    return functional.xielu(x, alpha_p, layer.beta + excess, layer.beta, layer.eps)


def _check_features(name: str, x: Array, parameter: Array, axis: int) -> None:
    """Raise unless `parameter` matches x along `axis`, where one channel would broadcast."""
    if parameter.size > 1:
        _arguments.normalize_static_axis(name, "axis", axis, x.shape)
        _checks.check_broadcast_operand(
            name, "the parameter", parameter.shape, "axis", axis, x.shape
        )


def create_kernel_init(
    mean: float, base_init: Callable[..., Array] = _LECUN_NORMAL
) -> Callable[..., Array]:
    """Return an initialiser that draws weights of variance 1/fan_in, as SELU's fixed point needs.

    A mean other than 0 also needs each unit's weights to sum to 0.
    """

    def draw_centered_weights(*arguments: Any) -> Array:
        weights = base_init(*arguments)
        fan_in = len(weights)
        if fan_in == 1:
            return weights
        return (weights - weights.mean(0, keepdims=True)) * (fan_in / (fan_in - 1)) ** 0.5

    return draw_centered_weights if mean else base_init


def apply_alpha_dropout(
    layer: Any, x: ArrayLike, is_training: bool, draw_key: Callable[[], Array]
) -> Array:
    """Apply the AlphaDropout `layer` to x. `draw_key` is called only if units may be dropped."""
    if not is_training or not can_drop(layer.rate):
        return jnp.asarray(x)
    option_names = ("broadcast_dims", "mean", "var", "alpha", "scale")
    return dropout.alpha_dropout(
        draw_key(), x, layer.rate, **{name: getattr(layer, name) for name in option_names}
    )


def can_drop(rate: ArrayLike) -> bool:
    """Return whether `rate` may be positive. An array's value may be unknown at trace time."""
    return dropout.is_jax_array(rate) or bool(rate)


def check_dropout(layer: Any) -> None:
    """Raise unless an AlphaDropout layer's rate and fixed point are valid."""
    dropout.compute_constants(layer.rate, layer.mean, layer.var, layer.alpha, layer.scale)


def check_layer_sizes(name: str, argument: str, sizes: Iterable[int]) -> tuple[int, ...]:
    """Return an MLP's layer sizes, or raise unless they are valid."""
    if not isinstance(sizes, Iterable):
        raise TypeError(f"{name}: {argument} must be a sequence of layer sizes, got {sizes!r}")
    checked = tuple(
        check_feature_count(name, f"{argument}[{i}]", value) for i, value in enumerate(sizes)
    )
    if not checked:
        raise ValueError(f"{name}: {argument} must hold at least one layer size")
    return checked


def run_self_normalizing_mlp(
    x: ArrayLike,
    layers: Sequence[Callable[[Array], Array]],
    apply_dropout: Callable[[Array], Array] | None,
    activate_final: bool,
    mean: float,
    var: float,
) -> Array:
    """Run linear `layers` in order, with SELU and then `apply_dropout` after each hidden one."""
    x = cast_input("SelfNormalizingMLP", x)
    alpha, scale = selu_parameters(mean, var)

    def activate(z: Array) -> Array:
        y = functional.selu(z, alpha=alpha, scale=scale)
        return y if apply_dropout is None else apply_dropout(y)

    return _mlp.run_sequentially(x, layers, activate, activate_final)
