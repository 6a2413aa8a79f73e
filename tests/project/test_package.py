"""The package's docstrings, version and names, as `help`, editors and type checkers see them."""

import doctest
import inspect
import re
import subprocess
import sys
from importlib import import_module, metadata

import jax
import pytest
import torch

import elukit
import elukit.jax as ej
import elukit.torch as ek
from elukit import contract, reference

NAMESPACE = {"elukit": elukit, "ek": ek, "ej": ej, "torch": torch, "jax": jax, "jnp": jax.numpy}
NAMESPACE |= {"contract": contract, "reference": reference}
FUNCTIONS = {
    f"{prefix}.{name}": function
    for prefix in ("elukit", "ek", "ej", "contract", "reference")
    for name, function in inspect.getmembers(NAMESPACE[prefix], inspect.isfunction)
    if name in getattr(NAMESPACE[prefix], "__all__", ())
    or (function.__module__ == f"elukit.{prefix}" and not name.startswith("_"))
}


def check_docstring(member, namespace):
    text = inspect.getdoc(member)
    assert set(inspect.signature(member).parameters) <= set(re.findall(r"\w+", text))
    examples = doctest.DocTestParser().get_doctest(text, namespace, member.__name__, None, None)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted and not failed


@pytest.mark.parametrize("name", FUNCTIONS)
def test_help_names_each_argument_and_has_an_example_that_runs(name):
    check_docstring(FUNCTIONS[name], NAMESPACE)


@pytest.mark.parametrize("public_class", [ek.FuseReport, ek.SelfNormalizingMLP])
def test_a_public_class_has_an_example_that_runs(public_class):
    check_docstring(public_class, NAMESPACE)


@pytest.mark.parametrize("library", ["linen", "nnx", "haiku"])
def test_each_jax_layer_documents_its_arguments_and_has_an_example_that_runs(library):
    framework = pytest.importorskip("haiku" if library == "haiku" else f"flax.{library}")
    layers = import_module(f"elukit.jax.{library}")
    aliases = {
        "linen": {"linen": layers},
        "nnx": {"nnx": framework, "layers": layers},
        "haiku": {"hk": framework, "haiku": layers},
    }
    for name in layers.__all__:
        check_docstring(getattr(layers, name), NAMESPACE | aliases[library])


def test_the_version_and_the_names_in_dir():
    assert elukit.__version__ == metadata.version("elukit")
    assert dir(elukit) == sorted([*elukit.__all__, "__version__"])


def test_a_type_checker_catches_a_misspelt_name(tmp_path):
    pytest.importorskip("mypy")
    code = "import elukit\nelukit.selu([1.0])\nelukit.sellu([1.0])"
    command = [sys.executable, "-m", "mypy", "--no-site-packages", "--ignore-missing-imports"]
    stub = tmp_path / "elukit.py"
    stub.write_text(
        inspect.getsource(elukit)
        .replace("from . ", "from absent ")
        .replace("from .", "from absent.")
    )
    process = subprocess.run([*command, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert re.findall(r'<string>:(\d): .*no attribute "(\w+)"', process.stdout) == [("3", "sellu")]
