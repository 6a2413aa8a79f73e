"""Flax NNX layers.

`dtype` is the type of the result and `param_dtype` that of the parameters. In the activation
layers `dtype` defaults to the input's: float32 parameters do not promote a half-precision input.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer, lecun_normal, zeros
from jax.typing import ArrayLike, DTypeLike

from elukit._extras import require_modules

from . import _layers, _mlp, functional

require_modules("flax", "flax")

from flax import nnx  # noqa: E402
from flax.nnx.nn.dtypes import promote_dtype  # noqa: E402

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

_LECUN_NORMAL = lecun_normal()
#: `nnx.capture` replaces this method while it records outputs.
_LINEAR_CALL = nnx.Linear.__call__


@_layers.document_layer
class Linear(nnx.Linear):
    """`flax.nnx.Linear` and then `activation`, with the same options and state.

    Under jit, the bias and the activation are fused.

    >>> layers.Linear(3, 4, activation=ej.selu, rngs=nnx.Rngs(0))(jnp.ones((2, 3))).shape
    (2, 4)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        activation: _mlp.Activation = functional.elu,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, **options)
        self.activation = activation

    def __call__(self, inputs: Array, *arguments: Any, **options: Any) -> Array:
        """Return activation(inputs·kernel + bias)."""
        return self.activation(super().__call__(inputs, *arguments, **options))


@_layers.document_layer
class MLP(nnx.Module):
    """Linear layers of sizes `features`, with `activation` after each but the last.

    Its state is that of `layers`, a list of `flax.nnx.Linear`. With one of elukit's activations,
    its gradient recomputes that rather than keeping its output.

    >>> layers.MLP(3, [8, 4], activation=ej.selu, rngs=nnx.Rngs(0))(jnp.ones((2, 3))).shape
    (2, 4)
    """

    def __init__(
        self,
        in_features: int,
        features: Sequence[int],
        *,
        activation: _mlp.Activation = functional.elu,
        activate_final: bool = False,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _LECUN_NORMAL,
        bias_init: Initializer = zeros,
        rngs: nnx.Rngs,
    ) -> None:
        self.layers = _create_linears(
            "MLP",
            in_features,
            features,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            bias_init=bias_init,
            rngs=rngs,
        )
        self.activation = activation
        self.activate_final = activate_final

    def __call__(self, x: ArrayLike) -> Array:
        """Run the network."""
        x, layers = jnp.asarray(x), self.layers
        if _mlp.can_recompute(self.activation) and all(
            _is_standard_linear(layer, layers[0]) for layer in layers
        ):
            weights = [(m.kernel[...], None if m.bias is None else m.bias[...]) for m in layers]
            if _mlp.has_expected_shapes(x, weights, [layer.out_features for layer in layers]):
                x, weights = _mlp.promote_dtypes(x, weights, layers[0].dtype)
                return _mlp.run_checkpointed(x, weights, self.activation, self.activate_final)
        return _mlp.run_sequentially(x, layers, self.activation, self.activate_final)


def _is_standard_linear(layer: Any, first_layer: Any) -> bool:
    """Return whether `layer` is an unmodified `nnx.Linear` with the dtypes of `first_layer`."""
    return (
        type(layer) is nnx.Linear
        and nnx.Linear.__call__ is _LINEAR_CALL
        and (layer.dtype, layer.kernel.dtype) == (first_layer.dtype, first_layer.kernel.dtype)
        and (layer.precision, layer.preferred_element_type) == (None, None)
        and (layer.dot_general, layer.promote_dtype) == (jax.lax.dot_general, promote_dtype)
    )


def _create_linears(name: str, in_features: int, features: Sequence[int], **options: Any) -> Any:
    """Return the Linear layers of an MLP."""
    in_features = _layers.check_feature_count(name, "in_features", in_features)
    sizes = in_features, *_layers.check_layer_sizes(name, "features", features)
    return nnx.List([nnx.Linear(n_in, n_out, **options) for n_in, n_out in pairwise(sizes)])


def _create_param(spec: _layers.ParamSpec, dtype: DTypeLike) -> nnx.Param[Array]:
    return nnx.Param(spec.create_array(dtype))


@_layers.document_layer
class BiasELU(nnx.Module):
    """ELU of x plus a learned `bias` along `axis`, to follow a layer with `use_bias=False`.

    `rngs` is needed only with a `bias_init` other than zeros.

    >>> layers.BiasELU(3, learn_alpha=True)(jnp.ones((2, 3))).shape
    (2, 3)
    """

    def __init__(
        self,
        features: int,
        alpha: float = 1.0,
        *,
        learn_alpha: bool = False,
        axis: int = -1,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        bias_init: Initializer = zeros,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if rngs is None and bias_init is not zeros:
            raise ValueError("BiasELU: a bias_init other than zeros needs rngs")
        shape = (_layers.check_feature_count("BiasELU", "features", features),)
        key = jax.random.key(0) if rngs is None else rngs.params()
        alpha_spec = _layers.describe_elu_alpha(shape, alpha)
        self.bias = nnx.Param(bias_init(key, shape, param_dtype))
        self.alpha = _create_param(alpha_spec, param_dtype) if learn_alpha else float(alpha)
        self.features = features
        self.axis = axis
        self.dtype = dtype
        self.param_dtype = param_dtype

    def __call__(self, x: ArrayLike, residual: ArrayLike | None = None) -> Array:
        """Return elu(x + bias + residual)."""
        x = _layers.cast_input("BiasELU", x, self.dtype)
        alpha = self.alpha[...] if isinstance(self.alpha, nnx.Param) else self.alpha
        y = functional.elu(x, alpha, bias=self.bias[...], residual=residual, axis=self.axis)
        return _layers.cast_input("BiasELU", y, self.dtype)


@_layers.document_layer
class PELU(nnx.Module):
    """PELU, (a/b)·x if x > 0, else a·(exp(x/b) - 1), with learned `a` and `b`.

    >>> layers.PELU(features=3)(jnp.ones((2, 3))).shape
    (2, 3)
    """

    def __init__(
        self,
        features: int | None = None,
        *,
        a_init: float = 1.0,
        b_init: float = 1.0,
        axis: int = -1,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        specs = _layers.describe_pelu_params(features, a_init, b_init)
        self.a, self.b = (_create_param(spec, param_dtype) for spec in specs)
        self.features = features
        self.axis = axis
        self.dtype = dtype
        self.param_dtype = param_dtype

    def __call__(self, x: ArrayLike) -> Array:
        """Return pelu(x, a, b)."""
        x = _layers.cast_input("PELU", x, self.dtype)
        return _layers.apply_pelu(x, self.a[...], self.b[...], self.axis)


@_layers.document_layer
class XIELU(nnx.Module):
    """xIELU with learned αp = softplus(`alpha_p`) and αn = β + softplus(`alpha_n`).

    Both parameters have shape (1,), and the values that transformers' `XIELUActivation` stores.

    >>> layers.XIELU()(jnp.ones((2, 3))).shape
    (2, 3)
    """

    def __init__(
        self,
        alpha_p_init: float = 0.8,
        alpha_n_init: float = 0.8,
        beta: float = 0.5,
        eps: float = -1e-6,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        self.alpha_p_init = alpha_p_init
        self.alpha_n_init = alpha_n_init
        self.beta = beta
        self.eps = eps
        self.dtype = dtype
        self.param_dtype = param_dtype
        specs = _layers.describe_xielu_params(alpha_p_init, alpha_n_init, beta, eps)
        self.alpha_p, self.alpha_n = (_create_param(spec, param_dtype) for spec in specs)

    def __call__(self, x: ArrayLike) -> Array:
        """Return xielu(x, αp, αn, beta, eps)."""
        x = _layers.cast_input("XIELU", x, self.dtype)
        return _layers.apply_xielu(self, x, self.alpha_p[...], self.alpha_n[...])


@_layers.document_layer
class PReLU(nnx.Module):
    """PReLU, x if x ≥ 0, else negative_slope·x, with a learned `negative_slope`.

    With `features=None` it has the parameters of `flax.nnx.PReLU`.

    >>> layers.PReLU(features=3)(jnp.ones((2, 3))).shape
    (2, 3)
    """

    def __init__(
        self,
        negative_slope_init: float = 0.01,
        *,
        features: int | None = None,
        axis: int = -1,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
    ) -> None:
        spec = _layers.describe_prelu_param(features, negative_slope_init)
        self.negative_slope = _create_param(spec, param_dtype)
        self.features = features
        self.axis = axis
        self.dtype = dtype
        self.param_dtype = param_dtype

    def __call__(self, inputs: ArrayLike) -> Array:
        """Return prelu(inputs, negative_slope)."""
        x = _layers.cast_input("PReLU", inputs, self.dtype)
        return _layers.apply_prelu(x, self.negative_slope[...], self.axis)


@_layers.document_layer
class AlphaDropout(nnx.Dropout):
    """`elukit.jax.alpha_dropout` with the interface of `flax.nnx.Dropout`.

    >>> layers.AlphaDropout(0.1, rngs=nnx.Rngs(0))(jnp.ones((2, 3))).shape
    (2, 3)
    """

    def __init__(
        self,
        rate: float,
        *,
        broadcast_dims: Sequence[int] = (),
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        mean: float = 0.0,
        var: float = 1.0,
        alpha: float | None = None,
        scale: float | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
    ) -> None:
        super().__init__(
            rate,
            broadcast_dims=broadcast_dims,
            deterministic=deterministic,
            rng_collection=rng_collection,
            rngs=rngs,
        )
        self.mean = mean
        self.var = var
        self.alpha = alpha
        self.scale = scale
        _layers.check_dropout(self)

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | Array | None = None,
    ) -> Array:
        """Drop units unless `deterministic`. Both keywords override the layer's own."""
        deterministic = self.deterministic if deterministic is None else deterministic
        if deterministic is None:
            raise ValueError("AlphaDropout: give `deterministic` to the constructor or the call")
        return _layers.apply_alpha_dropout(
            self, inputs, not deterministic, lambda: self._draw_key(rngs)
        )

    def _draw_key(self, rngs: nnx.Rngs | nnx.RngStream | Array | None) -> Array:
        source = self.rngs if rngs is None else rngs
        if source is None:
            raise ValueError("AlphaDropout: to train, give `rngs` to the constructor or the call")
        if isinstance(source, nnx.Rngs):
            source = source[self.rng_collection]
        return source() if isinstance(source, nnx.RngStream) else source


@_layers.document_layer
class SelfNormalizingMLP(nnx.Module):
    """Linear layers of sizes `features`, with SELU and alpha dropout after each but the last.

    Activations keep `mean` and `var` at any depth if the input has them. Weights start with
    variance 1/fan_in and biases at 0. `dtype` is passed to `flax.nnx.Linear`.

    >>> layers.SelfNormalizingMLP(3, [8, 4], rngs=nnx.Rngs(0))(jnp.ones((2, 3))).shape
    (2, 4)
    """

    def __init__(
        self,
        in_features: int,
        features: Sequence[int],
        *,
        dropout_rate: float = 0.0,
        activate_final: bool = False,
        mean: float = 0.0,
        var: float = 1.0,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.layers = _create_linears(
            "SelfNormalizingMLP",
            in_features,
            features,
            kernel_init=_layers.create_kernel_init(mean),
            dtype=dtype,
            param_dtype=param_dtype,
            rngs=rngs,
        )
        self.dropout = (
            AlphaDropout(dropout_rate, mean=mean, var=var, rngs=rngs)
            if _layers.can_drop(dropout_rate)
            else None
        )
        self.activate_final = activate_final
        self.mean = mean
        self.var = var

    def __call__(
        self, x: ArrayLike, *, deterministic: bool | None = None, rngs: nnx.Rngs | None = None
    ) -> Array:
        """Run the network. The keywords override those of the dropout layer."""
        apply_dropout = None
        if self.dropout is not None:
            apply_dropout = partial(self.dropout, deterministic=deterministic, rngs=rngs)
        return _layers.run_self_normalizing_mlp(
            x, self.layers, apply_dropout, self.activate_final, self.mean, self.var
        )
