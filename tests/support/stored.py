"""What users store: layer checkpoints, and pickled models and functions.

Run with a directory, this file writes them with the installed elukit, each with its output for X.
A new format gets a new directory with only the files that differ, and no directory is rewritten.

- v1: the format of commit 71fa332.
- v2: fused models keep torch's classes.
- v3: a fused MLP, fused elukit layers, and `recompute=False`.
- v4: a fused module holds a `FusedMarker`.
- v5: pickles name only `serialization.STABLE_MODULES`.
"""

import pickle
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np

X = np.linspace(-3, 3, 32, dtype=np.float32).reshape(2, 4, 4)

#: Each layer's arguments, by its name.
TORCH_LAYERS = {
    "ELU": {"alpha": 0.5},
    "SELU": {"alpha": 2.0, "scale": 0.75},
    "CELU": {"alpha": 0.5, "inplace": True},
    "LeakyReLU": {"negative_slope": 0.2},
    "PReLU": {"num_parameters": 4},
    "PELU": {"num_parameters": 4, "dim": 1},
    "BiasELU": {"features": 4, "learn_alpha": True},
    "AlphaDropout": {"p": 0.2, "var": 2.0},
    "FeatureAlphaDropout": {"p": 0.2},
    "SelfNormalizingMLP": {"in_features": 4, "hidden_features": [5], "out_features": 3},
}
JAX_LAYERS = {
    "BiasELU": ((), {"learn_alpha": True}),
    "PELU": ((), {"features": 4}),
    "PReLU": ((), {"features": 4}),
    "SelfNormalizingMLP": (([5, 3],), {}),
}


def call_with_fixed_seed(function):
    import torch

    torch.manual_seed(0)
    return function(torch.tensor(X)).detach()


def write_torch_files(directory):
    import torch
    from rsl_rl.modules import MLP
    from torch import nn

    import elukit.torch as ek

    torch.manual_seed(0)
    layers = {name: getattr(ek, name)(**arguments) for name, arguments in TORCH_LAYERS.items()}
    for layer in layers.values():
        for parameter in layer.parameters():
            nn.init.uniform_(parameter, 0.2, 1.0)
    fused = nn.Sequential(
        *(nn.Conv1d(4, 4, 1), nn.ELU(0.5, inplace=True), nn.Linear(4, 4), nn.SELU()),
        *(nn.LayerNorm(4), nn.CELU(2.0), ek.PELU()),
    )
    policy = MLP(4, 2, [5, 5])
    ek.fuse(fused, recompute=False)
    ek.fuse(policy)
    traced = torch.fx.symbolic_trace(nn.Sequential(*layers.values()))
    functions = {
        "elu": ek.elu,
        "celu": partial(ek.celu, alpha=0.5, bias=torch.ones(4)),
        "alpha_dropout": partial(ek.alpha_dropout, p=0.3, training=True),
    }
    objects = {**layers, "fused": fused, "traced": traced, **functions}
    for name, contents in {"whole": objects, "rsl_rl": {"policy": policy}}.items():
        torch.save(
            {k: (v, call_with_fixed_seed(v)) for k, v in contents.items()},
            directory / f"torch_{name}.pt",
        )
    checkpoints = {
        name: (layer.state_dict(), call_with_fixed_seed(layer)) for name, layer in layers.items()
    }
    torch.save(checkpoints, directory / "torch_checkpoints.pt")


def create_jax_layer(library, name):
    """Return a new layer's parameters as nested dicts, and `apply(parameters)`."""
    import jax

    arguments, options = JAX_LAYERS[name]
    layer_class, key = getattr(import_module(f"elukit.jax.{library}"), name), jax.random.key(0)
    is_mlp = name == "SelfNormalizingMLP"
    if library == "linen":
        layer, mode = layer_class(*arguments, **options), {"deterministic": True} if is_mlp else {}
        return layer.init(key, X, **mode), lambda p: layer.apply(p, X, **mode)
    if library == "haiku":
        mode = {"is_training": False} if is_mlp else {}
        transformed = import_module("haiku").transform(
            lambda: layer_class(*arguments, **options)(X, **mode)
        )
        return transformed.init(key), lambda p: transformed.apply(p, key)
    from flax import nnx

    features = (4,) if is_mlp or name == "BiasELU" else ()
    layer = layer_class(
        *features, *arguments, **options, **({"rngs": nnx.Rngs(0)} if is_mlp else {})
    )
    layer.eval()
    graph, state, other_state = nnx.split(layer, nnx.Param, ...)

    def apply(parameters):
        nnx.replace_by_pure_dict(state, parameters)
        return nnx.merge(graph, state, other_state)(X)

    return nnx.to_pure_dict(state), apply


def write_jax_files(directory):
    import jax

    import elukit.jax as ej

    rng = np.random.default_rng(0)
    for library in ("linen", "nnx", "haiku"):
        checkpoints = {}
        for name in JAX_LAYERS:
            initial, apply = create_jax_layer(library, name)
            trained = jax.tree.map(lambda p: rng.uniform(0.2, 1, p.shape).astype(p.dtype), initial)
            checkpoints[name] = (trained, np.asarray(apply(trained)))
        (directory / f"{library}_checkpoints.pkl").write_bytes(pickle.dumps(checkpoints))
    functions = [ej.elu, partial(ej.pelu, a=1.5, b=0.5)]
    (directory / "jax_functions.pkl").write_bytes(
        pickle.dumps([(function, np.asarray(function(X))) for function in functions])
    )


if __name__ == "__main__":
    write_torch_files(Path(sys.argv[1]))
    write_jax_files(Path(sys.argv[1]))
