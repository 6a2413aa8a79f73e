"""`Activation`: a definition traced into an expression, and the registry of all activations."""

import inspect
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from types import FunctionType
from typing import Any

from . import _checks, elementary
from ._compiler import python_source
from ._compiler.differentiation import derivative, may_be_infinite
from ._compiler.expression import Expression, Z, constant, create_node, sort_topologically
from ._compiler.program import Program, build_expressions, build_program

Definition = Callable[..., Any]

_MAX_PARAMETER_COUNT = 16
#: The key suffix of a definition whose name `functools.wraps` copied from another function.
_WRAPPER_SUFFIX = ".wrapper"
#: The keyword arguments that a call takes in addition to the parameters, with their defaults.
CALL_OPTIONS: dict[str, Any] = {
    "bias": None,
    "residual": None,
    "dim": -1,
    "axis": -1,
    "inplace": False,
}
#: The values of z at which a custom derivative is validated: 0.023 to 12,000, with both signs.
_SAMPLE_POINTS = [sign * 0.023 * 1.6**power for power in range(29) for sign in (-1, 1)]

#: Maps the attribute names in older pickles of an `Activation` to the current names.
_RENAMED_ATTRIBUTES = {
    "slope_from_output": "derivative_from_output",
    "has_slope_from_output": "has_derivative_from_output",
    "result_suffices": "saves_output",
    "gains_from_signs": "is_faster_with_positive_params",
}


class _Registry(dict[str, "Activation"]):
    def __missing__(self, key: str) -> "Activation":
        """Import the activation that a stored graph refers to, by module and qualified name."""
        name = key.partition("@")[0]
        try:
            function = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise KeyError(f"the activation {name} cannot be imported") from error
        if key in self:  # The import registered it.
            return self[key]
        if key.endswith(_WRAPPER_SUFFIX):
            raise KeyError(f"a wrapper of {name} defines the activation {key}: import it first")
        # A decorator above `@elukit.activation` binds the name to a wrapper.
        function = inspect.unwrap(function, stop=lambda f: get_defined_activation(f) is not None)
        if (activation := get_defined_activation(function)) is None:
            raise KeyError(f"{name} is not an activation")
        return activation


#: All activations by key. Compiled and traced graphs refer to an activation by its key.
ACTIVATIONS = _Registry()


def create_parameter_leaf(index: int) -> Expression:
    """Return the leaf for an activation's parameter."""
    return create_node("parameter", data=index)


class Activation:
    """A function of z and of parameters, as an expression."""

    def __init__(
        self,
        definition: Definition,
        derivatives: Mapping[str, Definition],
        *,
        is_built_in: bool = False,
        name: str = "",
        derivative_from_output: Definition | None = None,
        requires: Mapping[str, tuple[Callable[[Any], Any], str]] | None = None,
        limits: Sequence[str] = (),
        saves_output: bool = False,
        is_flat_at_zero: bool = False,
    ) -> None:
        """Trace `definition` and its custom `derivatives`, and register the activation.

        `requires` maps a scalar parameter to a predicate and to the constraint's text for the error
        message. `limits` lists the parameters that may be infinite, as all user-defined ones may.
        With `saves_output`, `derivative_from_output` is exact, so PyTorch saves only the output.
        With `is_flat_at_zero`, PyTorch's higher derivatives are 0 at z = 0, as for torch's ELU.
        """
        self.name: str = name or getattr(definition, "__name__", "activation")
        self.is_built_in = is_built_in
        (input_name, _), *parameters = _parse_signature(self.name, definition)
        self.parameters = tuple(name for name, _ in parameters)
        self.defaults = {
            name: value for name, value in parameters if value is not inspect.Parameter.empty
        }
        self.limits = tuple(limits) if self.is_built_in else self.parameters
        self.requires, self.is_flat_at_zero = dict(requires or {}), is_flat_at_zero

        variables = {input_name: Z} | {
            name: create_parameter_leaf(i) for i, name in enumerate(self.parameters)
        }
        self.value = self._trace(definition, variables)
        if Z not in self.value.leaves:
            raise ValueError(f"{self.name}: the value does not depend on {input_name}")
        if derivatives:
            self.value = self._attach_derivatives(derivatives, variables)
        self.derivative_from_output = (
            None
            if derivative_from_output is None
            else self._trace(derivative_from_output, variables)
        )
        self.has_derivative_from_output = derivative_from_output is not None
        nodes = sort_topologically([self.value], lambda _: True)
        #: True if the kernels are faster when the parameters are known to be positive.
        self.is_faster_with_positive_params = any(node.op == "known_positive" for node in nodes)
        #: True if a framework's autodiff of `value` may lose accuracy or produce NaN.
        self.needs_own_derivatives = not self.is_built_in and (
            bool(derivatives) or may_be_infinite(self.value)
        )
        self.saves_output = saves_output
        #: A user's key includes a digest of `value`, so a redefinition misses compiler caches.
        self.key = definition.__name__ if self.is_built_in else self._compute_key(definition)
        ACTIVATIONS.setdefault(self.key, self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Store the traced value: the definition's closure and globals may have changed since.

        cloudpickle calls this when it stores a user's function by value. No public object holds a
        built-in activation, and a user's has no expression other than `value`.
        """
        attributes = {name: value for name, value in vars(self).items() if name != "value"}
        return _restore_activation, (attributes, build_program([self.value]))

    def check_parameter(self, name: str, value: Any) -> float:
        """Validate the scalar parameter `name`, and return `value` as a float."""
        scalar = _checks.check_number(self.name, name, value, name in self.limits)
        if name in self.requires and not self.requires[name][0](scalar):
            raise ValueError(f"{self.name}: {name} must {self.requires[name][1]}, got {value}")
        return scalar

    def differentiate(self, root: Expression, variable: Expression) -> Expression:
        """Return d`root`/d`variable`. Only user definitions need the guard against 0·inf."""
        return derivative(root, variable, not self.is_built_in)

    def _compute_key(self, definition: Definition) -> str:
        digest = create_node("signature", self.value, data=self.parameters).digest
        name = f"{definition.__module__}:{getattr(definition, '__qualname__', self.name)}"
        return f"{name}@{digest}{_WRAPPER_SUFFIX if hasattr(definition, '__wrapped__') else ''}"

    def _trace(
        self, function: Definition, variables: dict[str, Expression], role: str = "the definition"
    ) -> Expression:
        try:
            get_signature(function).bind(*variables)
        except TypeError as error:
            raise TypeError(f"{self.name}: {role} must take ({', '.join(variables)})") from error
        try:
            return 0.0 + constant(function(*variables.values()))
        except (TypeError, AttributeError, RuntimeError) as error:
            raise TypeError(
                f"{self.name}: {role} uses something that elukit cannot compile ({error}). "
                "It may use arithmetic, abs, comparisons, and these from elukit.elementary: "
                + ", ".join(elementary.__all__)
            ) from error

    def _attach_derivatives(
        self, derivatives: Mapping[str, Definition], variables: dict[str, Expression]
    ) -> Expression:
        pairs = {leaf: self.differentiate(self.value, leaf) for leaf in variables.values()}
        for name, function in derivatives.items():
            if name not in variables:
                raise ValueError(
                    f"{self.name}: derivatives has {name!r}, not one of {[*variables]}"
                )
            custom_derivative = self._trace(function, variables, f"the derivative given for {name}")
            if not self.is_built_in:
                self._validate_derivative(name, custom_derivative, variables)
            pairs[variables[name]] = custom_derivative
        return elementary.with_derivatives(self.value, *pairs.items())

    def _validate_derivative(
        self, name: str, custom_derivative: Expression, variables: dict[str, Expression]
    ) -> None:
        """Raise unless `custom_derivative` matches the automatic derivative for `name`.

        Some tracers differentiate `value` itself, so a mismatch would make gradients depend on the
        execution mode.
        """
        roots = [custom_derivative, derivative(self.value, variables[name], False), self.value]
        compute = python_source.compile_function(roots, list(variables.values()))
        defaults = [self.defaults.get(p, 0.7 + 0.1 * i) for i, p in enumerate(self.parameters)]
        # A default of 0 or 1 would hide a missing term or factor.
        perturbed = [(1.37 + 0.06 * i) * value or 0.29 for i, value in enumerate(defaults)]
        for values, z in product((defaults, perturbed), _SAMPLE_POINTS):
            actual, expected, value = compute(z, *values)
            # The absolute term allows for cancellation in the automatic derivative.
            tolerance = 1e-5 * abs(expected) + 1e-7 * (1 + abs(value))
            if math.isfinite(actual + expected) and abs(actual - expected) > tolerance:
                point = zip(variables, (z, *values), strict=True)
                raise ValueError(
                    f"{self.name}: the derivative given for {name} is {actual:.6g} at "
                    f"{', '.join(f'{k} = {v:.6g}' for k, v in point)}, "
                    f"but the automatic derivative is {expected:.6g}"
                )


def define_built_in(*, derivatives: Mapping[str, Definition] | None = None, **options: Any) -> Any:
    """Return a decorator that defines a built-in activation. `options` go to `Activation`."""
    return lambda definition: Activation(definition, derivatives or {}, is_built_in=True, **options)


def get_defined_activation(function: object) -> Activation | None:
    """Return the `Activation` of a function that `@elukit.activation` returned, or else None.

    An unpickled copy of that function has one too, and a wrapper of it has none.
    """
    if not isinstance(function, FunctionType):
        return None
    activation = getattr(function, "activation", None)
    if not isinstance(activation, Activation):
        return None
    # `functools.wraps` copies the attribute but not the closure, whose only cell is `activation`.
    cells = function.__closure__ or ()
    return activation if len(cells) == 1 and cells[0].cell_contents is activation else None


def get_signature(function: Definition) -> inspect.Signature:
    """Return the signature of `function`, or of the function it wraps if it takes `*args`."""
    if inspect.isfunction(function) and not function.__code__.co_flags & inspect.CO_VARARGS:
        return inspect.signature(function, follow_wrapped=False)
    return inspect.signature(function)


def _restore_activation(attributes: dict[str, Any], program: Program) -> Activation:
    """Rebuild and register a user's activation without tracing. Pickles refer to this function."""
    restored = object.__new__(Activation)
    vars(restored).update({_RENAMED_ATTRIBUTES.get(k, k): v for k, v in attributes.items()})
    (restored.value,) = build_expressions(program)
    ACTIVATIONS.setdefault(restored.key, restored)
    return restored


def _parse_signature(name: str, definition: Definition) -> Sequence[tuple[str, Any]]:
    """Return each argument's name and default."""
    arguments = get_signature(definition).parameters.values()
    if not 1 <= len(arguments) <= 1 + _MAX_PARAMETER_COUNT:
        raise TypeError(f"{name}: a definition takes z and up to {_MAX_PARAMETER_COUNT} parameters")
    for index, argument in enumerate(arguments):
        if argument.kind not in (argument.POSITIONAL_ONLY, argument.POSITIONAL_OR_KEYWORD):
            raise TypeError(f"{name}: {argument.name} must be a positional, non-variadic argument")
        if index and argument.name in CALL_OPTIONS:
            raise TypeError(f"{name}: the parameter name {argument.name} is reserved")
        if index and argument.default is not argument.empty:
            _checks.check_number(name, f"the default of {argument.name}", argument.default, True)
    return [(argument.name, argument.default) for argument in arguments]
