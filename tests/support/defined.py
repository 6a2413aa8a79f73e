"""Activations as users would define them, each with the same function in NumPy."""

import numpy as np
from scipy.special import expit, ndtr

import elukit
from elukit import elementary as e


@elukit.activation
def lrelu(z, negative_slope=0.2, gain=2**0.5, clamp=256.0):
    return e.clip(gain * e.where(z > 0, z, negative_slope * z), -clamp, clamp)


def lrelu_in_numpy(z, negative_slope=0.2, gain=2**0.5, clamp=256.0):
    return np.clip(gain * np.where(z > 0, z, negative_slope * z), -clamp, clamp)


@elukit.activation
def all_operations(z, a=0.7):
    """Every operation, in terms that are all positive so that nothing cancels."""
    inner = e.where((z > -2) & ~(z >= 1) | (z == 3), e.exp(a * z), e.sqrt(abs(z)) + (z != 4))
    smooth = e.sigmoid(z) + e.tanh(z) ** 2 + e.softplus(-z) + e.normal_cdf(z / a)
    logs = e.log(2 + z**2) + e.log1p(e.expm1(e.minimum(5, z * z)))
    return inner + smooth + logs + e.maximum(z, z * z) * (1 + z * z) ** -0.5


def all_operations_in_numpy(z, a=0.7):
    is_inner = (z > -2) & ~(z >= 1) | (z == 3)
    inner = np.where(is_inner, np.exp(a * z), np.sqrt(abs(z)) + (z != 4))
    smooth = expit(z) + np.tanh(z) ** 2 + np.logaddexp(0, -z) + ndtr(z / a)
    logs = np.log(2 + z**2) + np.minimum(5, z * z)
    return inner + smooth + logs + np.maximum(z, z * z) / np.sqrt(1 + z * z)


@elukit.activation(derivatives={"z": lambda z: (1 + z * z) ** -0.5 / (1 + z * z)})
def isru(z):
    """The automatic derivative is a difference, which cancels for large z."""
    return z / e.sqrt(1 + z * z)
