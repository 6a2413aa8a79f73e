"""Times one activation against its baselines and a copy."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ..harness.cases import (
    BACKWARD,
    DEFAULT_DTYPES,
    FORCED_KERNELS,
    ITEMSIZE,
    Case,
    Functions,
    generate_normal,
)
from ..harness.errors import CaseFailed, UserError, format_error
from ..harness.framework import Framework
from ..harness.results import Job, Row
from ..harness.timing import run_interleaved
from ..harness.validation import Reference, count_sampled_channels


def create_jobs(
    frameworks: Sequence[Framework],
    cases: Sequence[Case],
    dtypes: Sequence[str],
    passes: Sequence[str],
    baselines: Functions,
    seconds: float,
) -> list[Job]:
    """Order the jobs by framework, since the thread pools of two would compete for the cores."""
    return [
        Job(
            _describe_case(framework, case, dtype, pass_),
            partial(measure_case, framework, case, dtype, pass_, supported, seconds),
        )
        for framework, supported in assign_baselines(frameworks, baselines, cases).items()
        for case in cases
        if framework.name == "torch" or not case.is_view
        for dtype in ([case.dtype] if case.dtype else dtypes or DEFAULT_DTYPES)
        if not dtypes or dtype in dtypes
        for pass_ in passes
    ]


def assign_baselines(
    frameworks: Sequence[Framework], baselines: Functions, cases: Sequence[Case]
) -> dict[Framework, Functions]:
    """Map each framework to its baselines, if it has any. A user's function is tried in each."""
    assigned: dict[Framework, Functions] = {
        f: {name: None for name in (*f.baseline_names, FORCED_KERNELS) if name in baselines}
        for f in frameworks
    }
    for name, function in baselines.items():
        if function is None or not cases:
            continue
        case, errors = min(cases, key=lambda case: case.numel), []
        if case.numel > 2**24:  # Even the smallest case may not fit in memory.
            case = replace(case, shape=tuple(min(size, 2) for size in case.shape))
        for framework in frameworks:
            try:
                inputs = case.create_inputs()
                framework.create_calls(case, "float32", inputs, None, {name: function})[name]()
                assigned[framework][name] = function
            except Exception as error:  # A user's function may raise anything.
                errors.append(f"In {framework.name}, {format_error(error)}")
        if len(errors) == len(frameworks):
            raise UserError("\n".join([f"{name} failed on {case.label}.", *errors]))
    return {f: names for f, names in assigned.items() if names.keys() - {FORCED_KERNELS}}


def _describe_case(framework: Framework, case: Case, dtype: str, pass_: str) -> Row:
    return {
        "framework": framework.name,
        "workload": case.workload,
        "case": case.label,
        "dtype": dtype,
        "pass": pass_,
        "elements": case.numel,
        # Forward reads x and writes y. Backward reads x and the gradient, and writes dx.
        "tensors": 2 + case.has_residual + (pass_ == BACKWARD) * (3 + case.has_residual),
    }


def measure_case(
    framework: Framework, case: Case, dtype: str, pass_: str, baselines: Functions, seconds: float
) -> Row:
    """Validate and time one case."""
    _require_case_memory(framework, case, dtype)
    if framework.name == "jax" and case.layout:  # JAX has no strides: use an NHWC shape.
        case = replace(case, shape=(case.shape[0], *case.shape[2:], case.channel_count), dim=-1)

    providers = {"elukit": None, **baselines, "copy": None}
    with framework.enable_precision(dtype):
        inputs = case.create_inputs()
        grad = generate_normal(case.shape, 3) if pass_ == BACKWARD else None
        calls = framework.create_calls(case, dtype, inputs, grad, providers)
        reference = Reference(framework, case, dtype, calls["elukit"])
        del inputs, grad

        row: Row = {"ulp": {}, "memory": {}}
        notes = []
        for name, call in [*calls.items()]:
            if name == "copy":
                framework.synchronize(call())
                continue
            is_elukit, is_user_function = name in ("elukit", FORCED_KERNELS), bool(providers[name])
            try:
                is_correct, row["ulp"][name] = reference.compare_results(call(), is_elukit)
            except Exception as error:
                if not is_user_function:
                    raise
                notes.append(f"{name} failed: {format_error(error)}")
                del calls[name]
                continue
            if not is_correct and is_elukit:
                raise CaseFailed("elukit's results differ from the float64 reference")
            if not is_correct:
                notes.append(f"{name} differs from the float64 reference")
            if modifies_input := is_user_function and reference.is_input_modified(call):
                notes.append(f"{name} writes into x, so it is timed on other values")
            if is_user_function and (modifies_input or not is_correct):
                row.setdefault("disqualified", []).append(name)
            row["memory"][name] = framework.measure_peak_bytes(call)

        row["wall"] = framework.measure_wall_times(calls, seconds)
        if framework.gpu_name:
            row["device"] = run_interleaved(framework.create_device_timers(calls), seconds)
    return row | ({"note": "; ".join(notes)} if notes else {})


def _require_case_memory(framework: Framework, case: Case, dtype: str) -> None:
    tensor_bytes = case.numel * max(ITEMSIZE[dtype], 4)
    reference_bytes = 16 * 8 * count_sampled_channels(case) * (case.numel // case.channel_count)
    if framework.gpu_name:  # Each provider's device timer holds several sets of buffers.
        device_bytes = 100 * case.numel * ITEMSIZE[dtype]
        framework.require_memory(device_bytes, 5 * tensor_bytes + reference_bytes)
    else:
        framework.require_memory(16 * tensor_bytes, reference_bytes)
