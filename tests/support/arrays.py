"""Array conversions, and the result type of a back end under test."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

DTYPES = ("float16", "bfloat16", "float32", "float64")


def make_array(values, dtype):
    return np.asarray(values, np.float64).astype(getattr(ml_dtypes, dtype, dtype))


def to_float64(values):
    return np.asarray(values).astype(np.float64)


class Result(NamedTuple):
    value: np.ndarray
    #: The gradient of each array argument, by name.
    gradients: dict
    #: The dtypes of "value" and of each gradient.
    dtypes: dict
