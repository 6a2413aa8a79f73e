"""Parses option values: names, shapes, and users' functions."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Collection, Sequence
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from .harness.cases import ACTIVATION_PARAMS, BACKWARD, BASELINES, FORWARD, Case, Functions
from .harness.errors import UserError
from .report.table import format_shape

Shape = tuple[int, ...]

#: Other spellings of the options' values.
_ALIASES = {
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("backward", "bwd", "fwd+bwd", "training"), BACKWARD),
    "bf16": "bfloat16",
    "fwd": FORWARD,
    "pytorch": "torch",
    "inplace": "in-place",
    "torch.compile": "compile",
    "leaky-relu": "leaky_relu",
    "elu-plus-one": "elu_plus_one",
    "gelu-tanh": "gelu_tanh",
    "swish": "silu",
    "cuda": "gpu",
}
#: An integer, with or without thousands separators.
_SIZE_PATTERN = r"[1-9]\d{0,15}|[1-9]\d{0,2}(?:[, ]\d{3}){1,4}"


def parse_choice(option: str, value: str, choices: Collection[str]) -> str:
    name = value.strip().lower()
    if name not in choices and (name := _ALIASES.get(name, name)) not in choices:
        raise UserError(f"{value!r} is not valid for {option}. Choose from {', '.join(choices)}.")
    return name


def parse_choices(option: str, values: Sequence[str] | None, choices: Collection[str]) -> list[str]:
    """Parse an option that may repeat, or hold a comma-separated list."""
    names = [parse_choice(option, value, choices) for value in _split_values(values)]
    return list(dict.fromkeys(names))


def parse_baselines(values: Sequence[str] | None, defaults: Sequence[str]) -> Functions:
    """Parse --peer. Users' functions extend `defaults`, unless a built-in baseline is named."""
    parsed = _parse_functions("--peer", values, BASELINES)
    return parsed if None in parsed.values() else dict.fromkeys(defaults) | parsed


def parse_activations(values: Sequence[str] | None) -> Functions:
    """Parse --activation, which may name a user's definition."""
    parsed = _parse_functions("--activation", values, ACTIVATION_PARAMS)
    for name, function in parsed.items():
        if function is not None and not hasattr(function, "activation"):
            hint = "To time another function against elukit's, give it as --peer."
            raise UserError(f"{name} is not an @elukit.activation. {hint}")
        params = [*inspect.signature(function).parameters.values()][1:] if function else []
        if missing := [param.name for param in params if param.default is param.empty]:
            raise UserError(f"{name} needs a default for {', '.join(missing)} to be timed.")
    return parsed


def create_cases(
    workload: str, shapes: Sequence[Shape], activations: Functions, **options: Any
) -> list[Case]:
    """Return a case for each shape and each of `activations`, which defaults to ELU."""
    return [
        Case(workload, shape, name, definition=definition, **options)
        for name, definition in (activations or {"elu": None}).items()
        for shape in shapes
    ]


def filter_workloads(cases: list[Case], patterns: Sequence[str]) -> list[Case]:
    """Return the cases whose workload contains one of `patterns`, ignoring case."""
    workloads = dict.fromkeys(case.workload for case in cases)
    selected = set()
    for pattern in patterns:
        if not (matches := {name for name in workloads if pattern.lower() in name.lower()}):
            raise UserError(f"No workload matches {pattern!r}. There are: {', '.join(workloads)}.")
        selected |= matches
    return [case for case in cases if case.workload in selected]


def _split_values(values: Sequence[str] | None) -> list[str]:
    return [value.strip() for text in values or () for value in text.strip(", ").split(",")]


def _parse_functions(
    option: str, values: Sequence[str] | None, choices: Collection[str]
) -> Functions:
    parsed: Functions = {}
    for value in _split_values(values):
        if ":" in value:
            parsed[value] = _import_function(value)
        else:
            parsed[parse_choice(option, value, [*choices, "MODULE:FUNCTION"])] = None
    return parsed


def _import_function(name: str) -> Callable[..., Any]:
    """Import module:function or file.py:function. The module may be in the working directory."""
    module, _, attribute = name.rpartition(":")
    path = Path(module).expanduser()
    if path.suffix == ".py" and not path.is_file():
        raise UserError(f"Cannot load {name}: there is no file {path}.")
    sys.path.insert(0, str((path.parent if path.suffix == ".py" else Path()).resolve()))
    try:
        module = _import_file(path) if path.suffix == ".py" else module
        function = pkgutil.resolve_name(f"{module}:{attribute}")
    except Exception as error:  # The user's module may raise anything.
        raise UserError(f"Cannot load {name}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.append(sys.path.pop(0))  # At index 0, the directory could shadow a library.
    if not callable(function) or isinstance(function, type):
        raise UserError(f"{name} is not a function.")
    return function


def _import_file(path: Path) -> str:
    """Import a file, and return its module's name, which is unique for each path."""
    name, file = re.sub(r"\W|^(?=\d)", "_", path.stem), str(path.resolve())
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != file:
        name += "_"
    if name not in sys.modules:
        spec: Any = spec_from_file_location(name, file)
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return name


def parse_shapes(values: Sequence[str] | None) -> list[Shape]:
    """Parse shapes such as 4096x512, 4,096×512, 4096,512 or (4096, 512), and lists of those."""
    parsed = []
    for text in values or ():
        normalized = re.sub(r"\s*[x×*]\s*", "x", " ".join(text.lower().replace("_", "").split()))
        for part in re.split(r"[)\]]+[ ,]*[(\[]+|;", normalized.replace("torch.size", "")):
            candidates = _list_candidates(part.strip("()[], "))
            if len(candidates) > 1:
                meanings = ", or ".join(" and ".join(map(format_shape, c)) for c in candidates)
                hint = "Write sizes without separators, and repeat --shape for each shape."
                raise UserError(f"--shape {text!r} could mean {meanings}. {hint}")
            if not candidates or any(len(shape) > 16 for shape in candidates[0]):
                hint = "up to 16 positive sizes, as integers joined by x, such as 4096x512"
                raise UserError(f"--shape takes {hint}, got {text!r}.")
            parsed += candidates[0]
    return list(dict.fromkeys(parsed))


def _list_candidates(text: str) -> list[list[Shape]]:
    """Return each valid parse. A comma or a space may separate shapes, sizes or thousands."""

    def parse_sizes(sizes: list[str]) -> Shape:
        is_valid = all(re.fullmatch(_SIZE_PATTERN, size) for size in sizes)
        return tuple(int(re.sub("[, ]", "", size)) for size in sizes) if is_valid else ()

    parts = re.split(", ?| ", text)
    if "x" not in text:  # 24,576 is two sizes, while 4,096 can only be one.
        by_comma = parse_sizes(text.split(", "))
        sizes = (", " in text and by_comma) or parse_sizes(parts) or (len(parts) == 2 and by_comma)
        return [[sizes]] if sizes else []
    candidates = [[parse_sizes(text.split("x"))]]
    for items in (parts, text.split(", ")):
        if len(items) > 1 and all("x" in item for item in items):
            candidates.append([parse_sizes(item.split("x")) for item in items])
            break
    return [candidate for candidate in candidates if all(candidate)]
