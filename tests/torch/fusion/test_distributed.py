"""DDP, FSDP2 and DTensor in two CPU processes on loopback, and activation checkpointing."""

import copy
import json
import os
import sys
import traceback
from datetime import timedelta
from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from dispatch_overrides import force_two_row_blocks, override_thresholds
from mlps import record_launches
from suite_plugin import fix_interpreter_bugs
from torch import nn
from torch.testing import assert_close
from torch.utils import checkpoint

import elukit.torch as ek

WORLD_SIZE = 2


def create_models():
    """Return a baseline model and its copy, the same in every process."""
    torch.manual_seed(0)
    shared = nn.ELU()
    baseline = nn.Sequential(nn.Linear(6, 8), shared, nn.Linear(8, 8), shared, nn.Linear(8, 4))
    return baseline, copy.deepcopy(baseline)


def gather_tensor(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_same_training(baseline, model, split_batch=True):
    """Check that each rank's shard of a batch gives the gradients of the full batch."""
    optimizers = [torch.optim.SGD(item.parameters(), 0.1) for item in (baseline, model)]
    for _ in range(2):  # The second step reads the updated weights.
        x = torch.randn(8, 6)
        baseline(x).square().mean().backward()
        model(x.chunk(WORLD_SIZE)[dist.get_rank()] if split_batch else x).square().mean().backward()
        assert_close(
            [gather_tensor(p.grad) for p in model.parameters()],
            [p.grad for p in baseline.parameters()],
        )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def check_ddp(mesh, fuse_first):
    baseline, model = create_models()
    if fuse_first:
        ek.fuse(model)
    model = nn.parallel.DistributedDataParallel(model)
    assert [entry.status for entry in ek.fuse(model)] == ["fused", "fused"]
    assert_same_training(baseline, model)


def check_fsdp(mesh, fuse_first, shard_each_layer):
    from torch.distributed.fsdp import fully_shard

    baseline, model = create_models()
    if fuse_first:
        ek.fuse(model)
    for layer in model[::2] if shard_each_layer else ():
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    assert {entry.status for entry in ek.fuse(model)} == {
        "swapped" if shard_each_layer else "fused"
    }
    assert len(model[:2]) == 2
    assert_same_training(baseline, model)
    ek.unfuse(model)
    assert type(model[1]) is nn.ELU
    assert_same_training(baseline, model)


def check_fsdp_with_learnable_activations(mesh):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    unsharded = nn.Sequential(
        nn.Linear(6, 8, bias=False), ek.BiasELU(8, learn_alpha=True), ek.PELU(8), ek.PReLU(8)
    )
    model = copy.deepcopy(unsharded)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    assert_same_training(unsharded, model)


def check_fsdp_with_recomputation(mesh):
    """Each block's parameters are freed before the next block replaces its saved output."""
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(6, 8), nn.PReLU(8), nn.Linear(8, 6)) for _ in range(3)]
    unsharded = nn.Sequential(*blocks)
    ek.fuse(model := copy.deepcopy(unsharded))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    assert_same_training(unsharded, model)


def run_in_row_blocks(mesh, case):
    with override_thresholds("large"), force_two_row_blocks() as row_block_calls:
        case(mesh)
    assert row_block_calls


def run_on_triton(mesh, case):
    if find_spec("triton") and "TRITON_INTERPRET" in os.environ:
        fix_interpreter_bugs()
        with ek.backend("triton"), record_launches() as names:
            case(mesh)
        assert "mlp_parameter_gradients" in names


def check_tensor_parallel(mesh):
    from torch.distributed.tensor import parallel

    baseline, model = create_models()
    ek.fuse(model)
    plan = {"0": parallel.ColwiseParallel(use_local_output=False), "2": parallel.RowwiseParallel()}
    assert_same_training(
        baseline, parallel.parallelize_module(model, mesh, plan), split_batch=False
    )


def check_dtensor(mesh, axis):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    torch.manual_seed(0)
    input_placement, broadcast_placement = Shard(axis), Shard(0) if axis else Replicate()
    # 7 rows and 5 channels do not divide evenly.
    values = [torch.randn(7, 5), torch.randn(7, 5), torch.randn(5), torch.rand(5) + 0.5]
    grad = torch.randn(7, 5)
    for function in (
        lambda x, _: partial(ek.elu, x),
        lambda x, _: partial(ek.selu, x),
        lambda x, _: partial(ek.elu_plus_one, x),
        lambda x, _: partial(ek.leaky_relu, x),
        lambda x, weight: partial(ek.celu, x, weight),
        lambda x, weight: partial(ek.pelu, x, weight, weight),
        lambda x, weight: partial(ek.prelu, x, weight),
    ):

        def compute_value_and_gradients(x, residual, bias, weight, grad, function=function):
            y = function(x, weight)(bias=bias, residual=residual)
            return y, *torch.autograd.grad(y, (x, residual, bias, weight), grad, allow_unused=True)

        unsharded = [value.clone().requires_grad_() for value in values]
        sharded = [
            distribute_tensor(
                value, mesh, [input_placement if value.ndim == 2 else broadcast_placement]
            )
            for value in (*unsharded, grad)
        ]
        with CommDebugMode() as communication:
            actual = compute_value_and_gradients(*sharded)
        assert communication.get_total_counts() == 0
        assert actual[0].placements == actual[1].placements == (input_placement,)
        assert_close(
            [gather_tensor(item) for item in actual], compute_value_and_gradients(*unsharded, grad)
        )

    with CommDebugMode() as communication:
        dropped = ek.alpha_dropout(sharded[0], 1.0, True)
    assert communication.get_total_counts() == 0
    assert not dropped.full_tensor().any()


CASES = {
    "ddp, in row blocks": partial(run_in_row_blocks, case=partial(check_ddp, fuse_first=True)),
    "fsdp, in row blocks": partial(
        run_in_row_blocks, case=partial(check_fsdp, fuse_first=True, shard_each_layer=False)
    ),
    "ddp, on triton": partial(run_on_triton, case=partial(check_ddp, fuse_first=True)),
    "fsdp, on triton": partial(
        run_on_triton, case=partial(check_fsdp, fuse_first=True, shard_each_layer=False)
    ),
    "fsdp, recomputed": check_fsdp_with_recomputation,
    "ddp, fused later": partial(check_ddp, fuse_first=False),
    "fsdp, fused later": partial(check_fsdp, fuse_first=False, shard_each_layer=False),
    "fsdp by layer": partial(check_fsdp, fuse_first=True, shard_each_layer=True),
    "fsdp by layer, fused later": partial(check_fsdp, fuse_first=False, shard_each_layer=True),
    "fsdp, learnable activations": check_fsdp_with_learnable_activations,
    "tensor parallel": check_tensor_parallel,
    "dtensor by row": partial(check_dtensor, axis=0),
    "dtensor by channel": partial(check_dtensor, axis=1),
}


def run_worker(rank, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = (directory / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), WORLD_SIZE, rank)
    mesh = dist.device_mesh.init_device_mesh("cpu", (WORLD_SIZE,))
    outcomes = {}
    for name, case in CASES.items():
        try:
            with override_thresholds("large"):
                case(mesh)
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
    (directory / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Run every case in one pair of processes, which take seconds to start."""
    if not (dist.is_available() and dist.is_gloo_available()):
        pytest.skip("needs torch.distributed with gloo")
    directory = tmp_path_factory.mktemp("distributed")
    torch.multiprocessing.spawn(run_worker, (directory,), WORLD_SIZE)
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(WORLD_SIZE)]


@pytest.mark.parametrize("name", CASES)
def test_in_two_processes(outcomes, name):
    for outcome in outcomes:
        assert outcome[name] == "passed", outcome[name]


def create_matmul_saving_contexts():
    return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": create_matmul_saving_contexts},
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_activation_checkpointing(options, size):
    gradients, x = [], torch.randn(8, 6)
    baseline, model = create_models()
    baseline.append(nn.SELU(inplace=True)).append(nn.AlphaDropout(0.3))
    model.append(nn.SELU(inplace=True)).append(ek.AlphaDropout(0.3))
    ek.fuse(model)
    if "context_fn" in options:
        baseline[5].inplace = model[5].inplace = False  # A saved matmul output is read-only.
    for module, call in [
        (baseline, baseline),
        (model, partial(checkpoint.checkpoint, model, **options)),
    ]:
        torch.manual_seed(1)
        leaf = x.clone().requires_grad_()
        call(leaf).square().sum().backward()
        gradients.append([leaf.grad, *(p.grad for p in module.parameters())])
    assert_close(*gradients)
