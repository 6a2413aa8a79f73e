"""Haiku modules.

As in Haiku's own modules, parameters take the input's dtype, and `hk.mixed_precision` policies
apply.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from elukit._extras import require_modules

from . import _layers, _mlp, functional

require_modules("haiku", "haiku")

import haiku as hk  # noqa: E402

__all__ = [
    "MLP",
    "PELU",
    "XIELU",
    "AlphaDropout",
    "BiasELU",
    "Linear",
    "PReLU",
    "SelfNormalizingMLP",
]

_LINEAR_CALL = hk.Linear.__call__


@_layers.document_layer
class Linear(hk.Linear):
    """`hk.Linear` and then `activation`, with the same options, name and parameters.

    Under jit, the bias and the activation are fused.

    >>> key, x = jax.random.key(0), jnp.ones((2, 3))
    >>> model = hk.transform(lambda x: haiku.Linear(4, activation=ej.selu)(x))
    >>> model.apply(model.init(key, x), key, x).shape
    (2, 4)
    """

    def __init__(
        self, *arguments: Any, activation: _mlp.Activation = functional.elu, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self.activation = activation

    def __call__(self, inputs: Array, **options: Any) -> Array:
        """Return activation(inputs·w + b)."""
        return self.activation(super().__call__(inputs, **options))


@_layers.document_layer
class MLP(hk.nets.MLP):
    """`hk.nets.MLP`, with the same arguments, defaults, name and parameters.

    With one of elukit's activations and no dropout, its gradient recomputes the activation rather
    than keeping its output.

    >>> key, x = jax.random.key(0), jnp.ones((2, 3))
    >>> model = hk.transform(lambda x: haiku.MLP([8, 4], activation=ej.selu)(x))
    >>> model.apply(model.init(key, x), key, x).shape
    (2, 4)
    """

    def __call__(
        self, inputs: Array, dropout_rate: float | None = None, rng: Array | None = None
    ) -> Array:
        """Run the network."""
        x = jnp.asarray(inputs)
        can_checkpoint = dropout_rate is None and rng is None
        can_checkpoint = can_checkpoint and not (hk.running_init() or _is_linear_intercepted())
        has_linears = {type(layer) for layer in self.layers} == {hk.Linear}
        if not (can_checkpoint and has_linears and x.ndim and _mlp.can_recompute(self.activation)):
            result: Array = super().__call__(inputs, dropout_rate, rng)
            return result
        weights, fan_in = [], x.shape[-1]
        for layer in self.layers:
            layer.input_size, fan_in = fan_in, layer.output_size
            weights.append(_ParamReader(name=hk.force_name(layer.module_name))(layer, x.dtype))
        return _mlp.run_checkpointed(x, weights, self.activation, self.activate_final)


def _is_linear_intercepted() -> bool:
    """Return whether other code observes or changes the calls or parameters of Linear layers."""
    # Haiku has no public query for these. If a private name is missing, assume an interceptor.
    try:
        from haiku._src.base import param_getter_stack
        from haiku._src.mixed_precision import _mixed_precision_interceptor
        from haiku._src.module import interceptor_stack, method_hook_stack
    except ImportError:
        return True
    # The first policy on any class installs `_mixed_precision_interceptor` permanently.
    has_interceptor = any(hook is not _mixed_precision_interceptor for hook in interceptor_stack)
    has_policy = hk.mixed_precision.get_policy(hk.Linear) is not None
    is_patched = hk.Linear.__call__ is not _LINEAR_CALL
    return bool(
        has_interceptor or has_policy or is_patched or method_hook_stack or param_getter_stack
    )


class _ParamReader(hk.Module):
    """Reads a Linear layer's parameters, by taking that layer's module name."""

    def __call__(self, layer: Any, dtype: Any) -> _mlp.Weights:
        w = hk.get_parameter("w", (layer.input_size, layer.output_size), dtype)
        return w, hk.get_parameter("b", w.shape[1:], dtype) if layer.with_bias else None


def _get_param(spec: _layers.ParamSpec, dtype: Any) -> Array:
    param: Array = hk.get_parameter(
        spec.name, spec.shape, dtype, lambda *_: spec.create_array(dtype)
    )
    return param


@_layers.document_layer
class BiasELU(hk.Module):
    """ELU of x plus a learned bias `b` along `axis`, to follow a layer with `with_bias=False`.

    >>> key, x = jax.random.key(0), jnp.ones((2, 3))
    >>> model = hk.transform(lambda x: haiku.BiasELU(learn_alpha=True)(x))
    >>> model.apply(model.init(key, x), key, x).shape
    (2, 3)
    """

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        learn_alpha: bool = False,
        axis: int = -1,
        b_init: Callable[..., Array] = jnp.zeros,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.alpha = alpha
        self.alpha_spec = _layers.describe_elu_alpha((), alpha)
        self.learn_alpha = learn_alpha
        self.axis = axis
        self.b_init = b_init

    def __call__(self, x: ArrayLike, residual: ArrayLike | None = None) -> Array:
        """Return elu(x + b + residual)."""
        x = _layers.cast_input("BiasELU", x)
        shape = (_layers.get_channel_count("BiasELU", x, self.axis),)
        bias = hk.get_parameter("b", shape, x.dtype, self.b_init)
        alpha: ArrayLike = self.alpha
        if self.learn_alpha:
            alpha = _get_param(self.alpha_spec._replace(shape=shape), x.dtype)
        return functional.elu(x, alpha, bias=bias, residual=residual, axis=self.axis)


@_layers.document_layer
class PELU(hk.Module):
    """PELU, (a/b)·x if x > 0, else a·(exp(x/b) - 1), with learned `a` and `b`.

    >>> key, x = jax.random.key(0), jnp.ones((2, 3))
    >>> model = hk.transform(lambda x: haiku.PELU(features=3)(x))
    >>> model.apply(model.init(key, x), key, x).shape
    (2, 3)
    """

    def __init__(
        self,
        features: int | None = None,
        *,
        a_init: float = 1.0,
        b_init: float = 1.0,
        axis: int = -1,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.specs = _layers.describe_pelu_params(features, a_init, b_init)
        self.axis = axis

    def __call__(self, x: ArrayLike) -> Array:
        """Return pelu(x, a, b)."""
        x = _layers.cast_input("PELU", x)
        a, b = (_get_param(spec, x.dtype) for spec in self.specs)
        return _layers.apply_pelu(x, a, b, self.axis)


@_layers.document_layer
class XIELU(hk.Module):
    """xIELU with learned αp = softplus(`alpha_p`) and αn = β + softplus(`alpha_n`).

    Both parameters have shape (1,), and the values that transformers' `XIELUActivation` stores.

    >>> key, x = jax.random.key(0), jnp.ones((2, 3))
    >>> model = hk.transform(lambda x: haiku.XIELU()(x))
    >>> model.apply(model.init(key, x), key, x).shape
    (2, 3)
    """

    def __init__(
        self,
        alpha_p_init: float = 0.8,
        alpha_n_init: float = 0.8,
        beta: float = 0.5,
        eps: float = -1e-6,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.alpha_p_init = alpha_p_init
        self.alpha_n_init = alpha_n_init
        self.beta = beta
        self.eps = eps
        self.specs = _layers.describe_xielu_params(alpha_p_init, alpha_n_init, beta, eps)

    def __call__(self, x: ArrayLike) -> Array:
        """Return xielu(x, αp, αn, beta, eps)."""
        x = _layers.cast_input("XIELU", x)
        alpha_p, alpha_n = (_get_param(spec, x.dtype) for spec in self.specs)
        return _layers.apply_xielu(self, x, alpha_p, alpha_n)


@_layers.document_layer
class PReLU(hk.Module):
    """PReLU, x if x ≥ 0, else negative_slope·x, with a learned `negative_slope`.

    >>> key, x = jax.random.key(0), jnp.ones((2, 3))
    >>> model = hk.transform(lambda x: haiku.PReLU(features=3)(x))
    >>> model.apply(model.init(key, x), key, x).shape
    (2, 3)
    """

    def __init__(
        self,
        negative_slope_init: float = 0.01,
        *,
        features: int | None = None,
        axis: int = -1,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name or "prelu")  # Haiku would derive "p_re_lu".
        self.spec = _layers.describe_prelu_param(features, negative_slope_init)
        self.axis = axis

    def __call__(self, x: ArrayLike) -> Array:
        """Return prelu(x, negative_slope)."""
        x = _layers.cast_input("PReLU", x)
        return _layers.apply_prelu(x, _get_param(self.spec, x.dtype), self.axis)


@_layers.document_layer
class AlphaDropout(hk.Module):
    """`elukit.jax.alpha_dropout` with keys from `hk.next_rng_key`.

    >>> key, x = jax.random.key(0), jnp.ones((2, 3))
    >>> model = hk.transform(lambda x: haiku.AlphaDropout(0.1)(x, is_training=True))
    >>> model.apply(model.init(key, x), key, x).shape
    (2, 3)
    """

    def __init__(
        self,
        rate: float,
        *,
        broadcast_dims: Sequence[int] = (),
        mean: float = 0.0,
        var: float = 1.0,
        alpha: float | None = None,
        scale: float | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.rate = rate
        self.broadcast_dims = broadcast_dims
        self.mean = mean
        self.var = var
        self.alpha = alpha
        self.scale = scale
        _layers.check_dropout(self)

    def __call__(self, x: ArrayLike, is_training: bool) -> Array:
        """Drop units if `is_training`, and return x otherwise."""
        return _layers.apply_alpha_dropout(self, x, is_training, hk.next_rng_key)


@_layers.document_layer
class SelfNormalizingMLP(hk.Module):
    """Linear layers of `output_sizes`, with SELU and alpha dropout after each but the last.

    Activations keep `mean` and `var` at any depth if the input has them. Weights start with
    variance 1/fan_in and biases at 0.

    >>> key, x = jax.random.key(0), jnp.ones((2, 3))
    >>> model = hk.transform(lambda x: haiku.SelfNormalizingMLP([8, 4])(x))
    >>> model.apply(model.init(key, x), key, x).shape
    (2, 4)
    """

    def __init__(
        self,
        output_sizes: Iterable[int],
        *,
        dropout_rate: float = 0.0,
        activate_final: bool = False,
        mean: float = 0.0,
        var: float = 1.0,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        sizes = _layers.check_layer_sizes("SelfNormalizingMLP", "output_sizes", output_sizes)
        # Haiku's default does not compensate for truncation, and has 0.77 of this variance.
        base_init = hk.initializers.VarianceScaling(1.0, "fan_in", "truncated_normal")
        w_init = _layers.create_kernel_init(mean, base_init)
        self.layers = [hk.Linear(n, w_init=w_init, name=f"linear_{i}") for i, n in enumerate(sizes)]
        has_dropout = _layers.can_drop(dropout_rate)
        self.dropout = AlphaDropout(dropout_rate, mean=mean, var=var) if has_dropout else None
        self.activate_final = activate_final
        self.mean = mean
        self.var = var

    def __call__(self, x: ArrayLike, is_training: bool | None = None) -> Array:
        """Run the network. With dropout, `is_training` must be given."""
        apply_dropout = None
        if self.dropout is not None:
            if is_training is None:
                raise ValueError("SelfNormalizingMLP: with dropout, the call needs is_training")
            apply_dropout = partial(self.dropout, is_training=is_training)
        return _layers.run_self_normalizing_mlp(
            x, self.layers, apply_dropout, self.activate_final, self.mean, self.var
        )
