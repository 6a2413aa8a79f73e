"""Draws img/formulas.png, the picture in numerics.md."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from elukit import reference

CURVES: dict[str, tuple[str, dict[str, float]]] = {
    "elu": ("elu", {}),
    "selu": ("selu", {}),
    "celu, α = 0.5": ("celu", {"alpha": 0.5}),
    "pelu, a = 1.5, b = 2": ("pelu", {"a": 1.5, "b": 2.0}),
    "prelu or leaky_relu, 0.2": ("prelu", {"weight": 0.2}),
    "elu_plus_one": ("elu_plus_one", {}),
}

z = np.linspace(-4, 2, 601)
figure, (value_axes, derivative_axes) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
for label, (name, parameters) in CURVES.items():
    exact = reference.evaluate(name, z, **parameters)
    style = "--" if name == "elu_plus_one" else "-"
    value_axes.plot(z, exact.value, style, label=label)
    derivative_axes.plot(z, exact.derivative, style)
for axes, title in ((value_axes, "value"), (derivative_axes, "derivative")):
    axes.set(title=title, xlabel="z")
    axes.grid(alpha=0.3)
value_axes.legend(frameon=False, fontsize=9)
figure.savefig(Path(__file__).parent / "img" / "formulas.png", dpi=110)
