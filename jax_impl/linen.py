"""Flax Linen layers.

`dtype` is the type of the result and `param_dtype` that of the parameters. In the activation
layers `dtype` defaults to the input's: float32 parameters do not promote a half-precision input.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer, lecun_normal, zeros
from jax.typing import ArrayLike, DTypeLike

from elukit._extras import require_modules

from . import _layers, _mlp, functional

require_modules("flax", "flax")

from flax import linen as nn  # noqa: E402

__all__ = [
    "MLP",
    "PELU",
    "XIELU",
    "AlphaDropout",
    "BiasELU",
    "Dense",
    "PReLU",
    "SelfNormalizingMLP",
]

_DENSE_CALL = nn.Dense.__call__


@_layers.document_layer
class Dense(nn.Dense):
    """`flax.linen.Dense` and then `activation`, with the same options and parameters.

    Under jit, the bias and the activation are fused.

    >>> key, x = jax.random.key(0), jnp.ones((2, 3))
    >>> linen.Dense(4, activation=ej.selu).init_with_output(key, x)[0].shape
    (2, 4)
    """

    activation: _mlp.Activation = functional.elu

    def __call__(self, inputs: Array) -> Array:
        """Return activation(inputs·kernel + bias)."""
        return self.activation(super().__call__(inputs))


@_layers.document_layer
class MLP(nn.Module):
    """Dense layers of sizes `features`, with `activation` after each but the last.

    Its parameters are those of `flax.linen.Dense` layers in a compact module: `Dense_0` and on.
    With one of elukit's activations, its gradient recomputes that rather than keeping its output.

    >>> key, x = jax.random.key(0), jnp.ones((2, 3))
    >>> linen.MLP([8, 4], activation=ej.selu).init_with_output(key, x)[0].shape
    (2, 4)
    """

    features: Sequence[int]
    activation: _mlp.Activation = functional.elu
    activate_final: bool = False
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer = lecun_normal()
    bias_init: Initializer = zeros

    @nn.compact
    def __call__(self, x: ArrayLike) -> Array:
        """Run the network."""
        x, sizes = jnp.asarray(x), _layers.check_layer_sizes("MLP", "features", self.features)
        names = [f"Dense_{index}" for index in range(len(sizes))]
        stored = [nn.unbox(self.get_variable("params", name, {})) for name in names]
        keys = {"kernel", "bias"} if self.use_bias else {"kernel"}
        can_checkpoint = _mlp.can_recompute(self.activation) and not _is_dense_intercepted(self)
        if can_checkpoint and all(params.keys() == keys for params in stored):
            weights = [(params["kernel"], params.get("bias")) for params in stored]
            if _mlp.has_expected_shapes(x, weights, sizes):
                x, weights = _mlp.promote_dtypes(x, weights, self.dtype)
                return _mlp.run_checkpointed(x, weights, self.activation, self.activate_final)
        # Dense layers create and validate the parameters, and have outputs that Flax can capture.
        options = ("use_bias", "dtype", "param_dtype", "kernel_init", "bias_init")
        create_dense = partial(nn.Dense, **{option: getattr(self, option) for option in options})
        layers = [
            create_dense(features=size, name=name) for size, name in zip(sizes, names, strict=True)
        ]
        return _mlp.run_sequentially(x, layers, self.activation, self.activate_final)


def _is_dense_intercepted(parent: nn.Module) -> bool:
    """Return whether other code observes or changes the calls of `parent`'s Dense layers."""
    # Flax has no public query for interceptors. If the private name is missing, assume one.
    has_interceptor = bool(getattr(nn.module, "_global_interceptor_stack", True))
    is_patched = nn.Dense.__call__ is not _DENSE_CALL
    return has_interceptor or is_patched or parent.is_mutable_collection("intermediates")


def _get_param(layer: Any, spec: _layers.ParamSpec) -> Array:
    param: Array = layer.param(spec.name, lambda _: spec.create_array(layer.param_dtype))
    return param


@_layers.document_layer
class BiasELU(nn.Module, kw_only=True):
    """ELU of x plus a learned `bias` along `axis`, to follow a layer with `use_bias=False`.

    >>> key, x = jax.random.key(0), jnp.ones((2, 3))
    >>> linen.BiasELU(learn_alpha=True).init_with_output(key, x)[0].shape
    (2, 3)
    """

    alpha: float = 1.0
    learn_alpha: bool = False
    axis: int = -1
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    bias_init: Initializer = zeros

    @nn.compact
    def __call__(self, x: ArrayLike, residual: ArrayLike | None = None) -> Array:
        """Return elu(x + bias + residual)."""
        x = _layers.cast_input("BiasELU", x, self.dtype)
        shape = (_layers.get_channel_count("BiasELU", x, self.axis),)
        bias = self.param("bias", self.bias_init, shape, self.param_dtype)
        alpha: ArrayLike = self.alpha
        if self.learn_alpha:
            alpha = _get_param(self, _layers.describe_elu_alpha(shape, self.alpha))
        y = functional.elu(x, alpha, bias=bias, residual=residual, axis=self.axis)
        return _layers.cast_input("BiasELU", y, self.dtype)


@_layers.document_layer
class PELU(nn.Module):
    """PELU, (a/b)·x if x > 0, else a·(exp(x/b) - 1), with learned `a` and `b`.

    >>> key, x = jax.random.key(0), jnp.ones((2, 3))
    >>> linen.PELU(features=3).init_with_output(key, x)[0].shape
    (2, 3)
    """

    features: int | None = None
    a_init: float = 1.0
    b_init: float = 1.0
    axis: int = -1
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: ArrayLike) -> Array:
        """Return pelu(x, a, b)."""
        specs = _layers.describe_pelu_params(self.features, self.a_init, self.b_init)
        a, b = (_get_param(self, spec) for spec in specs)
        return _layers.apply_pelu(_layers.cast_input("PELU", x, self.dtype), a, b, self.axis)


@_layers.document_layer
class XIELU(nn.Module):
    """xIELU with learned αp = softplus(`alpha_p`) and αn = β + softplus(`alpha_n`).

    Both parameters have shape (1,), and the values that transformers' `XIELUActivation` stores.

    >>> key, x = jax.random.key(0), jnp.ones((2, 3))
    >>> linen.XIELU().init_with_output(key, x)[0].shape
    (2, 3)
    """

    alpha_p_init: float = 0.8
    alpha_n_init: float = 0.8
    beta: float = 0.5
    eps: float = -1e-6
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: ArrayLike) -> Array:
        """Return xielu(x, αp, αn, beta, eps)."""
        specs = _layers.describe_xielu_params(
            self.alpha_p_init, self.alpha_n_init, self.beta, self.eps
        )
        alpha_p, alpha_n = (_get_param(self, spec) for spec in specs)
        x = _layers.cast_input("XIELU", x, self.dtype)
        return _layers.apply_xielu(self, x, alpha_p, alpha_n)


@_layers.document_layer
class PReLU(nn.PReLU):
    """PReLU, x if x ≥ 0, else negative_slope·x, with a learned `negative_slope`.

    With `features=None` it has the parameters of `flax.linen.PReLU`.

    >>> key, x = jax.random.key(0), jnp.ones((2, 3))
    >>> linen.PReLU(features=3).init_with_output(key, x)[0].shape
    (2, 3)
    """

    features: int | None = None
    axis: int = -1
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, inputs: ArrayLike) -> Array:
        """Return prelu(inputs, negative_slope)."""
        spec = _layers.describe_prelu_param(self.features, self.negative_slope_init)
        x = _layers.cast_input("PReLU", inputs, self.dtype)
        return _layers.apply_prelu(x, _get_param(self, spec), self.axis)


@_layers.document_layer
class AlphaDropout(nn.Dropout):
    """`elukit.jax.alpha_dropout` with the interface of `flax.linen.Dropout`.

    >>> key, x = jax.random.key(0), jnp.ones((2, 3))
    >>> linen.AlphaDropout(0.1, deterministic=False).init_with_output(key, x)[0].shape
    (2, 3)
    """

    mean: float = 0.0
    var: float = 1.0
    alpha: float | None = None
    scale: float | None = None

    def __call__(
        self, inputs: ArrayLike, deterministic: bool | None = None, rng: Array | None = None
    ) -> Array:
        """Drop units unless `deterministic`, with `rng` or a key from `rng_collection`."""
        _layers.check_dropout(self)
        is_training = not nn.merge_param("deterministic", self.deterministic, deterministic)
        return _layers.apply_alpha_dropout(
            self,
            inputs,
            is_training,
            lambda: self.make_rng(self.rng_collection) if rng is None else rng,
        )


@_layers.document_layer
class SelfNormalizingMLP(nn.Module):
    """Dense layers of sizes `features`, with SELU and alpha dropout after each but the last.

    Activations keep `mean` and `var` at any depth if the input has them. Weights start with
    variance 1/fan_in and biases at 0. `dtype` is passed to `flax.linen.Dense`.

    >>> key, x = jax.random.key(0), jnp.ones((2, 3))
    >>> linen.SelfNormalizingMLP([8, 4]).init_with_output(key, x)[0].shape
    (2, 4)
    """

    features: Sequence[int]
    dropout_rate: float = 0.0
    activate_final: bool = False
    mean: float = 0.0
    var: float = 1.0
    deterministic: bool | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: ArrayLike, deterministic: bool | None = None) -> Array:
        """Run the network. With dropout, give `deterministic` here or to the constructor."""
        create_dense = partial(
            nn.Dense,
            kernel_init=_layers.create_kernel_init(self.mean),
            dtype=self.dtype,
            param_dtype=self.param_dtype,
        )
        sizes = _layers.check_layer_sizes("SelfNormalizingMLP", "features", self.features)
        layers = [create_dense(size) for size in sizes]
        apply_dropout = None
        if _layers.can_drop(self.dropout_rate):
            dropout = AlphaDropout(
                self.dropout_rate, deterministic=self.deterministic, mean=self.mean, var=self.var
            )
            _layers.check_dropout(dropout)
            apply_dropout = partial(dropout, deterministic=deterministic)
        return _layers.run_self_normalizing_mlp(
            x, layers, apply_dropout, self.activate_final, self.mean, self.var
        )
