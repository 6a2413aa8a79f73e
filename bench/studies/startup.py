"""Times the first calls in a new process, with and without cached kernels."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np

from ..harness.framework import Framework
from ..harness.results import Job, Row
from ..report.table import Table, format_duration

_STAGES = ("import framework", "import elukit", "first call", "second call", "first backward")

#: The third statement is untimed, which excludes the device's initialization.
_STATEMENTS = {
    "torch": (
        "import torch",
        "import elukit.torch as ek",
        "x, b = (torch.randn(s, device='cuda' if {gpu} else 'cpu') for s in ((4096, 512), 512))\n"
        "x[0, 0].item()",
        *["ek.elu(x, bias=b)[0, 0].item()"] * 2,
        "ek.elu(x.requires_grad_(), bias=b.requires_grad_()).sum().backward(); b.grad[0].item()",
    ),
    "jax": (
        "import jax, numpy",
        "import elukit.jax as ej",
        "device = jax.devices('gpu' if {gpu} else 'cpu')[0]\n"
        "data = numpy.random.randn(4096, 512), numpy.random.randn(512)\n"
        "x, b = jax.block_until_ready(jax.device_put(data, device))\n"
        "f = jax.jit(lambda x, b: ej.elu(x, bias=b))",
        *["f(x, b).block_until_ready()"] * 2,
        "jax.block_until_ready(jax.jit(jax.grad(lambda *a: f(*a).sum(), (0, 1)))(x, b))",
    ),
}
_SCRIPT = """
import sys, time
for statement in sys.argv[1:]:
    start = time.perf_counter()
    exec(statement)
    print(time.perf_counter() - start)
"""


def create_jobs(frameworks: Sequence[Framework], repeat_count: int) -> list[Job]:
    return [Job({"framework": f.name}, partial(measure_case, f, repeat_count)) for f in frameworks]


def measure_case(framework: Framework, repeat_count: int) -> Row:
    """Return each stage's median. JAX has no disk cache by default, so it has one state."""
    statements = [text.format(gpu=bool(framework.gpu_name)) for text in _STATEMENTS[framework.name]]
    states = ("not cached", "cached") if framework.name == "torch" else ("not cached",)
    samples: dict[str, list[list[float]]] = {state: [] for state in states}
    for _ in range(repeat_count):
        with TemporaryDirectory() as directory:
            environment = os.environ | {"NUMBA_CACHE_DIR": directory, "TRITON_CACHE_DIR": directory}
            for state in states:
                output = subprocess.check_output(
                    [sys.executable, "-c", _SCRIPT, *statements], env=environment, text=True
                )
                seconds = [float(line) for line in output.split()[-len(statements) :]]
                samples[state].append(seconds[:2] + seconds[3:])
    medians = {s: dict(zip(_STAGES, np.median(v, 0), strict=True)) for s, v in samples.items()}
    return {"seconds": medians}


def create_tables(rows: list[Row]) -> Iterator[Table]:
    records = [
        {"kernels": f"{row['framework']}, {state}"}
        | {stage: format_duration(seconds) for stage, seconds in stages.items()}
        for row in rows
        for state, stages in row["seconds"].items()
    ]
    yield Table("summary", "A new process", records)
