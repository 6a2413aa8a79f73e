"""The activations that are linear on each side of zero."""

from .._compiler.expression import Expression
from .._definition import define_built_in
from ..elementary import where


@define_built_in(derivative_from_output=lambda y: where(y <= 0, 0.0, 1.0), saves_output=True)
def relu(z: Expression) -> Expression:
    return where(z <= 0, 0.0, z)


@define_built_in(derivative_from_output=lambda y, weight: where(y > 0, 1.0, weight))
def prelu(z: Expression, weight: Expression) -> Expression:
    return where(z > 0, z, weight * z)


@define_built_in(derivative_from_output=lambda y, negative_slope: where(y > 0, 1.0, negative_slope))
def leaky_relu(z: Expression, negative_slope: Expression) -> Expression:
    return where(z > 0, z, negative_slope * z)
