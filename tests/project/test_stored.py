"""Stored files of every version load and give the same outputs. New pickles name stable paths."""

import copy
import io
import pickle
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from fusing import list_kernel_calls
from stored import JAX_LAYERS, TORCH_LAYERS, X, call_with_fixed_seed, create_jax_layer
from torch import nn
from torch.testing import assert_close

import elukit.torch as ek
from elukit.torch import serialization
from elukit.torch.compat.migration import LEGACY_NAMES

DATA = Path(__file__).parents[1] / "data"


def parametrize_versions(name):
    directories = sorted(path.parent for path in DATA.glob(f"v*/{name}"))
    return pytest.mark.parametrize("directory", directories, ids=lambda directory: directory.name)


@parametrize_versions("torch_whole.pt")
@pytest.mark.parametrize("name", ["whole", "rsl_rl"])
def test_pickled_torch_models_and_functions(directory, name, size):
    if name == "rsl_rl":
        pytest.importorskip("rsl_rl")
    for loaded, expected in torch.load(directory / f"torch_{name}.pt", weights_only=False).values():
        for function in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
            assert_close(call_with_fixed_seed(function), expected)


@parametrize_versions("torch_checkpoints.pt")
@pytest.mark.parametrize("name", TORCH_LAYERS)
def test_torch_checkpoints(directory, name):
    state, expected = torch.load(directory / "torch_checkpoints.pt")[name]
    layer = getattr(ek, name)(**TORCH_LAYERS[name])
    layer.load_state_dict(state)
    assert_close(call_with_fixed_seed(layer), expected)


@parametrize_versions("nnx_checkpoints.pkl")
@pytest.mark.parametrize("name", JAX_LAYERS)
@pytest.mark.parametrize("library", ["linen", "nnx", "haiku"])
def test_jax_checkpoints(directory, library, name):
    pytest.importorskip("haiku" if library == "haiku" else "flax")
    stored, expected = pickle.loads((directory / f"{library}_checkpoints.pkl").read_bytes())[name]
    initial, apply = create_jax_layer(library, name)
    assert jax.tree.map(np.shape, stored) == jax.tree.map(np.shape, initial)
    np.testing.assert_allclose(apply(stored), expected, rtol=1e-5)


@parametrize_versions("jax_functions.pkl")
def test_pickled_jax_functions(directory):
    for function, expected in pickle.loads((directory / "jax_functions.pkl").read_bytes()):
        np.testing.assert_allclose(function(X), expected, rtol=1e-6)


@pytest.mark.parametrize("version", ["v2", "v3", "v4", "v5"])
def test_a_pickled_model_is_still_fused(version, large):
    pytest.importorskip("rsl_rl")
    policy, _ = torch.load(DATA / version / "torch_rsl_rl.pt", weights_only=False)["policy"]
    assert len(list_kernel_calls(policy, torch.tensor(X))) == 2


def test_a_new_pickle_names_only_stable_modules():
    layers = [getattr(ek, name)(**arguments) for name, arguments in TORCH_LAYERS.items()]
    graph = torch.fx.symbolic_trace(nn.Sequential(*layers, ek.XIELU()))
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.ELU(), nn.Linear(4, 4), ek.PELU(), nn.Linear(4, 4))
    report = ek.fuse(model)
    model(torch.tensor(X)).sum().backward()
    public_objects = [getattr(ek, name) for name in ek.__all__]
    # Protocol 2 ends each module name with a newline, and an FX graph holds its imports as source.
    data = pickle.dumps([public_objects, layers, graph, model, report], protocol=2)
    module_names = {name.decode() for name in re.findall(rb"elukit(?:\.\w+)+", data)}
    assert module_names == {f"elukit.torch.{name}" for name in serialization.STABLE_MODULES}


def serialize_global(path):
    """Return the pickle opcode that loads the object at `path` within `elukit.torch`."""
    module_name, _, name = f"elukit.torch.{path}".rpartition(".")
    return pickle.GLOBAL + f"{module_name}\n{name}\n".encode()


@pytest.mark.parametrize(("path", "name"), LEGACY_NAMES.items())
def test_a_legacy_name_resolves(path, name):
    assert pickle.loads(serialize_global(path) + pickle.STOP) is getattr(serialization, name)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("fusion.install.FusedMarker", "FusedMarker"),
        ("fusion.install.blank", "create_empty_fused_module"),
        ("serialization.FusedMarker", "FusedMarker"),
        ("serialization.create_empty_fused_module", "create_empty_fused_module"),
    ],
)
def test_weights_only_loading_accepts_a_fused_module_helper(path, name):
    helper, file = getattr(serialization, name), io.BytesIO()
    torch.save(helper, file, _use_new_zipfile_serialization=False)  # This format has no checksum.
    data = file.getvalue().replace(
        serialize_global(f"serialization.{name}"), serialize_global(path)
    )
    assert serialize_global(path) in data
    assert torch.load(io.BytesIO(data), weights_only=True) is helper
