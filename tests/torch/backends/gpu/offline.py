"""Compiles the Triton kernels for a target without a GPU, through the real launch code.

Run as `python offline.py MODE` without TRITON_INTERPRET. It prints one JSON value per line:

- a key of `TARGETS`: a record for each kernel;
- "corrupt-cache": a kernel's record, before and after its cache file is truncated;
- "stub": the launch count of each MLP step on the stub driver `fake_gpu`.
"""

import json
import re
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

sys.path.append(str(Path(__file__).parents[3] / "support"))
from mlps import create_model, use_precision_mode

import elukit.torch as ek
from elukit.torch._base import internals
from elukit.torch.backends.gpu.elementwise import launch as elementwise_launch
from elukit.torch.backends.gpu.launcher import CompiledLauncher
from elukit.torch.backends.gpu.mlp import launch as mlp_launch

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
RSL_RL_WIDTHS = (235, 512, 256, 128, 12)
#: The smallest MLP that reaches the largest tile and the last pipeline stage of every kernel.
SMALL_WIDTHS = (128, 128, 256)


def install_compile_only_driver(target):
    """Make every launch only compile. Return a list that collects each kernel and its arguments."""
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        utils=SimpleNamespace(get_device_properties=lambda _: {"multiprocessor_count": 132}),
    )
    triton.runtime.driver.set_active(driver)
    kernels = []

    def compile_without_loading(self, pointers):
        return self.kernel.warmup(pointers, *self.arguments, grid=(1,), **self.options)

    def record_launch(self, device, tensors):
        pointers = tuple(tensors[0] if tensor is None else tensor for tensor in tensors)
        arguments = dict(zip(self.kernel.arg_names[1:], self.arguments, strict=True))
        kernels.append((self._compile_variant(pointers), arguments))

    CompiledLauncher._compile_and_load = compile_without_loading
    CompiledLauncher.launch, CompiledLauncher.preload = record_launch, lambda *_: None
    elementwise_launch.check_device = mlp_launch.check_device = lambda _: None
    internals.get_current_device = lambda: -1
    return kernels


def create_leaf(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, requires_grad=True)


def run_elu(*shape, dtype=torch.bfloat16):
    return ek.elu(create_leaf(*shape, dtype=dtype), bias=create_leaf(shape[1], dtype=dtype), dim=1)


def run_pelu(*shape, dtype):
    x, residual = (create_leaf(*shape, dtype=dtype) for _ in range(2))
    a, b, bias = (create_leaf(shape[1], dtype=dtype) for _ in range(3))
    return ek.pelu(x, a, b, bias=bias, residual=residual, dim=1)


def run_mlp(widths, mode, row_count=2):
    model = create_model(widths).cpu()
    ek.fuse(model)
    with use_precision_mode(mode, "cpu"):
        return model(torch.ones(row_count, widths[0]))


def run_step(forward):
    with ek.backend("triton"):
        output = forward()
        output.backward(torch.ones_like(output))


def list_cases(target_name):
    """Return the forward function of each case, by name."""
    cases = {
        "bfloat16 column mode": partial(run_elu, 64, 512),
        "float32 unaligned row mode": partial(run_elu, 4, 16, 1001, dtype=torch.float32),
        "float64 selu": lambda: ek.selu(create_leaf(64, 512, dtype=torch.float64)),
        "float16 learnable": partial(run_pelu, 64, 400, dtype=torch.float16),
        "float32 mlp": partial(run_mlp, SMALL_WIDTHS, "float32"),
    }
    if target_name == "gfx942":  # It has no TF32.
        return cases | {"autocast mlp": partial(run_mlp, SMALL_WIDTHS, "autocast")}
    # Half precision has tiles of the same bytes as TF32, and the matmul instructions of "bf16x6".
    cases["tf32 mlp"] = partial(run_mlp, SMALL_WIDTHS, "tf32")
    if target_name != "sm_90":
        return cases
    return cases | {
        "autocast mlp": partial(run_mlp, RSL_RL_WIDTHS, "autocast"),
        "float32 mlp, 4099 rows": partial(run_mlp, SMALL_WIDTHS, "float32", 4099),
        "bfloat16 column mode, 4099 rows": partial(run_elu, 4099, 512),
        "bfloat16 400 channels": partial(run_elu, 64, 400),
        "bfloat16 row mode": partial(run_elu, 4, 16, 1920),
        "bfloat16 no bias": lambda: ek.elu(create_leaf(64, 512, dtype=torch.bfloat16)),
        "bfloat16 unaligned column mode": partial(run_elu, 63, 100),
        "float32 column mode": partial(run_elu, 64, 512, dtype=torch.float32),
        "float32 in place": lambda: ek.elu(create_leaf(64, 512) * 1, inplace=True),
        "float32 elu_plus_one": lambda: ek.elu_plus_one(create_leaf(64, 512)),
        "float32 prelu": lambda: ek.prelu(create_leaf(4, 8, 2), create_leaf(8)),
    }


def describe_kernel(compiled, arguments):
    metadata, name = compiled.metadata, compiled.name.removeprefix("elukit_")
    is_cuda = metadata.target.backend == "cuda"
    assembly = compiled.asm["ptx" if is_cuda else "amdgcn"]
    record = {
        "name": name,
        "hash": compiled.hash,
        "binary_bytes": len(compiled.asm["cubin" if is_cuda else "hsaco"]),
        "shared_memory_bytes": metadata.shared,
        "tensor_memory_columns": getattr(metadata, "tmem_size", 0) or 0,
        "uses_tensor_cores": bool(re.search(r"mma\.sync|wgmma|tcgen05\.mma|v_mfma", assembly)),
        "parameter_types": re.findall(r"\.param \.(\w+)", assembly),
    }
    if metadata.target.arch == 90 and name != "mlp_pack":
        opcodes = re.findall(r"^\S+\t(?:@!?U?P\w+ )?([A-Z][\w.]*)", compiled.asm["sass"], re.M)
        record["opcodes"] = [opcode for opcode in opcodes if opcode != "NOP"]
    if name == "activation":
        spec, tile = arguments["SPEC"], arguments["TILE"]
        record |= {
            "name": "forward" if spec.grad_dtype == "absent" else "backward",
            "is_unaligned": tile.is_unaligned,
            "itemsize": getattr(torch, spec.out_dtype).itemsize,
            "numel_per_thread": tile.block_rows * tile.block_columns // (32 * metadata.num_warps),
            "input_count": 1 + (spec.residual_dtype != "absent") + (spec.grad_dtype != "absent"),
        }
    return record


def compile_cases(target_name):
    kernels = install_compile_only_driver(TARGETS[target_name])
    for case, forward in list_cases(target_name).items():
        run_step(forward)
        yield from ({"case": case, **describe_kernel(*kernel)} for kernel in kernels)
        kernels.clear()


def compile_with_corrupt_cache():
    kernels = install_compile_only_driver(TARGETS["sm_80"])
    for _ in range(2):
        with ek.backend("triton"):
            run_elu(64, 512)
        yield describe_kernel(*kernels.pop())
        (path,) = Path(triton.knobs.cache.dir).rglob("elukit_activation.json")
        path.write_bytes(path.read_bytes()[:20])
        elementwise_launch.elukit_activation.device_caches.clear()  # As in a new process.


def count_stub_launches():
    import fake_gpu

    for depth in (4, 24):
        with fake_gpu.device(emulate=False) as gpu:
            run_step(partial(run_mlp, (16,) * (depth + 1), "autocast", 4099))
        yield gpu.launches


if __name__ == "__main__":
    modes = {"corrupt-cache": compile_with_corrupt_cache, "stub": count_stub_launches}
    for result in modes.get(sys.argv[1], partial(compile_cases, sys.argv[1]))():
        print(json.dumps(result))
