"""`@elukit.activation`: turns a user's definition into a function for every framework."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from importlib import import_module
from typing import Any, overload

from ._compiler.expression import Expression, Z, constant, substitute
from ._definition import CALL_OPTIONS, Activation, Definition, create_parameter_leaf, get_signature


@overload
def activation(definition: Definition, /) -> Callable[..., Any]: ...
@overload
def activation(
    *, derivatives: Mapping[str, Definition]
) -> Callable[[Definition], Callable[..., Any]]: ...
def activation(
    definition: Definition | None = None, /, *, derivatives: Mapping[str, Definition] | None = None
) -> Any:
    """Turn a `definition`, of z and its parameters, into an activation for every framework.

    The definition runs once, on symbols, and may use arithmetic and `elukit.elementary`.
    `derivatives` maps an argument's name to a function with the same arguments, which replaces
    the automatic derivative with a more accurate one.

    >>> @elukit.activation
    ... def squareplus(z, b=4.0):
    ...     return (z + elukit.elementary.sqrt(z * z + b)) / 2
    >>> squareplus([0.0, 1.5])  # Or a tensor, or a JAX array.
    [1.0, 2.0]

    Besides the parameters, the result takes `bias`, `residual`, `dim` and `inplace` with a tensor,
    and `bias`, `residual` and `axis` with a JAX array.
    """
    if definition is None:
        return lambda definition: _create_function(definition, derivatives or {})
    return _create_function(definition, derivatives or {})


def _create_function(definition: Definition, derivatives: Mapping[str, Definition]) -> Any:
    """Return the public function. It is a `FunctionType`, so pickle needs no special support."""
    spec = Activation(definition, derivatives)

    @wraps(definition, updated=())
    def function(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _call(spec, x, args, kwargs)

    first, *parameters = get_signature(definition).parameters.values()
    options = [inspect.Parameter(k, first.KEYWORD_ONLY, default=v) for k, v in CALL_OPTIONS.items()]
    x = inspect.Parameter("x" if first.name in CALL_OPTIONS else first.name, first.POSITIONAL_ONLY)
    signature = inspect.Signature([x, *parameters, *options])
    vars(function).update(activation=spec, __signature__=signature)
    return function


def _call(spec: Activation, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dispatch on the type of `x` to its framework. Pickles refer to this function."""
    if len(args) > len(spec.parameters):
        parameter_count = len(spec.parameters)
        raise TypeError(f"{spec.name}: takes {parameter_count} parameters after its input")
    parameters = [*args]
    for name in spec.parameters[len(args) :]:
        if name not in kwargs and name not in spec.defaults:
            raise TypeError(f"{spec.name}: the parameter {name} is missing")
        parameters.append(kwargs.pop(name) if name in kwargs else spec.defaults[name])

    option_names: tuple[str, ...] = ()
    if hasattr(x, "__torch_function__"):
        from elukit.torch.functional import activate

        option_names = "inplace", "bias", "residual", "dim"
    elif isinstance(x, (list, tuple)):
        activate = import_module(".lists", __package__).activate
    elif not isinstance(x, Expression):
        activate = import_module(".jax._activate", __package__).activate
        option_names = "bias", "residual", "axis"
    for name in kwargs:
        if name not in option_names:
            reason = "is given twice" if name in spec.parameters else "is not an argument"
            raise TypeError(f"{spec.name}: {name} {reason} for a {type(x).__name__}")
    if isinstance(x, Expression):  # Called from another definition: inline the expression.
        replacements = {create_parameter_leaf(i): constant(v) for i, v in enumerate(parameters)}
        return substitute(spec.value, {Z: x} | replacements)
    options = [kwargs.get(name, CALL_OPTIONS[name]) for name in option_names]
    return activate(spec.key, x, tuple(parameters), *options)
