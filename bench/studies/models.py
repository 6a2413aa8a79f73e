"""Times the training and inference steps of models, with and without elukit."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product

import numpy as np

from ..harness.cases import ITEMSIZE
from ..harness.errors import CaseSkipped, format_error
from ..harness.framework import Framework
from ..harness.results import Job, Row
from ..harness.validation import require_close
from . import model_specs as specs
from .model_specs import ModelProvider


def create_jobs(
    frameworks: Sequence[Framework],
    models: Sequence[str],
    modes: Sequence[str],
    dtypes: Sequence[str],
    sizes: Mapping[str, Sequence[int]],
    seconds: float,
) -> list[Job]:
    """`sizes` has the MLPs' row counts by step, and the input lengths of two models by name."""
    jobs = []
    for framework, model, dtype in product(frameworks, models, dtypes):
        is_dtype_supported = model != "ppo" or dtype == "float32"
        if specs.MODELS[model].framework != framework.name or not is_dtype_supported:
            continue
        for mode, step in product(modes, specs.STEPS):
            if mode in specs.GPU_MODES:
                shapes = specs.list_gpu_input_shapes(model, mode, step, dtype)
            else:
                model_sizes = sorted(sizes.get(model, sizes[step]))
                shapes = specs.list_input_shapes(model, mode, step, dtype == dtypes[0], model_sizes)
            for shape in shapes:
                row = {"model": model, "dtype": dtype, "mode": mode, "step": step, "input": shape}
                jobs.append(Job(row, partial(measure_case, framework, row, seconds)))
    return jobs


def create_demo_job(framework: Framework, row_count: int, seconds: float) -> Job:
    is_torch = framework.name == "torch"
    model, mode = ("rsl_rl-layers", "eager") if is_torch else ("flax-mlp", "compiled")
    # elukit is faster on a GPU only if device time dominates, which takes a larger batch.
    row_count = min(row_count, 24576) * (4 if framework.gpu_name else 1)
    shape = [row_count, (specs.RSL_RL_WIDTHS if is_torch else specs.DEEP_WIDTHS)[0]]
    row = {"model": model, "dtype": "float32", "mode": mode, "step": "training", "input": shape}
    return Job(row, partial(measure_case, framework, row, seconds, 20 if is_torch else 0))


def measure_case(framework: Framework, row: Row, seconds: float, step_count: int = 0) -> Row:
    """Validate and time one case. If `step_count` > 0, first train and record the losses."""
    spec, dtype, mode = specs.MODELS[row["model"]], row["dtype"], row["mode"]
    if not find_spec(spec.module):
        raise CaseSkipped(f"{spec.package} is not installed: run pip install {spec.package}")
    try:
        import_module(spec.module)
    except Exception as error:  # A library may be incompatible with the installed torch.
        raise CaseSkipped(f"{spec.package} cannot be imported: {format_error(error)}") from error
    framework.require_memory(math.prod(row["input"]) * spec.memory_factor * ITEMSIZE[dtype])
    create_providers = import_module(f".{framework.name}_models", __package__).create_providers
    with framework.enable_precision("tf32" if mode == "gpu-tf32" else dtype):
        x = framework.create_random(row["input"], 0, dtype)
        providers = create_providers(framework, row, x)
        outputs = (framework.to_numpy(providers[n].compute_output()) for n in ("stock", "elukit"))
        precision = "bfloat16" if mode in ("gpu-tf32", "gpu-autocast") else dtype
        require_close(next(outputs), next(outputs), precision)
        training: Row = {}
        if step_count:
            losses = {name: _train_model(framework, p, step_count) for name, p in providers.items()}
            training = {"loss": losses, "training steps": step_count}
        calls = {name: provider.step for name, provider in providers.items()}
        framework.warm_up(calls, 2)  # Compiles, and allocates the optimizer's state.
        memory = {name: framework.measure_peak_bytes(call) for name, call in calls.items()}
        return training | {"memory": memory, "wall": framework.measure_wall_times(calls, seconds)}


def _train_model(framework: Framework, provider: ModelProvider, step_count: int) -> list[float]:
    """Return the loss before and after `step_count` steps."""
    outputs = [framework.to_numpy(provider.compute_output())]
    for _ in range(step_count):
        provider.step()
    outputs.append(framework.to_numpy(provider.compute_output()))
    return [float(np.square(y - 1).mean()) for y in outputs]
