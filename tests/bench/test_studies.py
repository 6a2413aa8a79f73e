"""elukit-bench on tiny shapes. No test asserts a time."""

import contextlib
import signal
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from benching import (
    QUICK_OPTIONS,
    SPEED_COMMAND,
    STORED_RESULT_PATH,
    read_rows,
    run_command,
)

import elukit.torch as ek
from elukit.bench import cli
from elukit.bench.harness import results, timing
from elukit.bench.harness.cases import ACTIVATION_PARAMS, BACKWARD, FORWARD, SUITES, Case
from elukit.bench.harness.errors import UserError
from elukit.bench.harness.framework import FRAMEWORKS, load_frameworks
from elukit.bench.options import parse_choices
from elukit.bench.studies import (
    activations,
    jax_models,
    jax_routes,
    model_specs,
    models,
    routes,
    speed,
)

pytestmark = pytest.mark.usefixtures("bench_directory")


@pytest.fixture(autouse=True)
def single_round(monkeypatch):
    monkeypatch.setattr(timing, "_MIN_ROUND_COUNT", 1)


def load_cpu_framework(name):
    return load_frameworks([name], "cpu")[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shape 0x4", "positive sizes"),
        ("--shape 4x", "positive sizes"),
        ("--shape 4x4 --dim 2", "out of range"),
        ("sweep --shape 4x4", "not both"),
        ("--no-bias", "need --shape"),
        ("[bold]all", "'[bold]all' is not valid"),
        ("--dtype int8", "Choose from float32"),
        ("--workload nobody", "EnCodec"),
        ("--framework jax --peer eager", "nothing to run"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    assert message in run_command(f"speed {arguments}", status=2)
    assert not list(Path().iterdir())


def test_speed_records_measurements_and_metadata():
    assert "GB/s" in run_command(SPEED_COMMAND)
    result = results.load_result(Path("out.json"))
    assert result["complete"] and {"torch", "jax", "elukit"} <= set(result["versions"])
    assert result["devices"]["torch"] == {"gpu": None, "threads": torch.get_num_threads()}
    order = [(row["framework"], row["pass"]) for row in result["rows"]]
    assert order == [(name, pass_) for name in ("torch", "jax") for pass_ in (FORWARD, BACKWARD)]
    first = result["rows"][0]
    assert set(first["wall"]) == {"elukit", "eager", "in-place", "copy"}
    assert first["memory"] == {"elukit": 128, "eager": 256, "in-place": 128}


def list_case_variants():
    """Yield each framework with the suites' distinct cases, at tiny shapes.

    JAX compiles for each case, so it omits the views, which it does not support, and the family's
    cases without a bias, since `workloads` has such cases too.
    """
    cases = {
        replace(case, workload="", shape=(3, 4, 5, 6)[: len(case.shape)]): case.workload
        for suite in SUITES.values()
        for case in suite
    }
    for (case, workload), name in product(cases.items(), FRAMEWORKS):
        if name == "torch" or not (case.is_view or (workload == "family" and not case.has_bias)):
            yield pytest.param(name, case, id=f"{name} {case.label} {case.dtype}".strip())


@pytest.mark.parametrize(("name", "case"), [*list_case_variants()])
def test_every_provider_matches_the_reference(name, case):
    framework = load_cpu_framework(name)
    with ek.backend("torch"):  # Compiling each kernel would take most of this file's time.
        baselines = {key: None for key in framework.baseline_names if key != "compile"}
        row = speed.measure_case(framework, case, case.dtype or "float32", BACKWARD, baselines, 0)
    assert "wall" in row and not {"note", "failed"} & row.keys()


@pytest.mark.parametrize("name", ACTIVATION_PARAMS)
@pytest.mark.parametrize("has_bias", [False, True])
def test_the_in_place_baseline_does_not_modify_its_inputs(name, has_bias):
    case = Case("", (3, 4), name, has_bias=has_bias, has_residual=has_bias)
    calls = load_cpu_framework("torch").create_calls(
        case, "float32", case.create_inputs(), None, dict.fromkeys(["eager", "in-place"])
    )
    for call in calls.values():
        call()
        assert np.array_equal(call.arguments[0].numpy(), case.create_inputs()["x"])
        assert torch.equal(call()[0], calls["eager"]()[0])


@pytest.mark.parametrize(
    "incorrect_elu",
    [
        lambda x, bias, dim: torch.where(x + bias > 0, x + bias, (x + bias).exp() - 1),
        lambda x, bias, dim: torch.nn.functional.elu(x + bias.detach() + 0 * bias),
    ],
    ids=["value", "bias gradient"],
)
def test_an_incorrect_result_is_not_timed(monkeypatch, incorrect_elu):
    monkeypatch.setattr(ek, "elu", incorrect_elu)
    command = f"speed --shape 64x64 --dtype fp32 --peer eager --pass backward {QUICK_OPTIONS}"
    assert "differ from the float64 reference" in run_command(command, status=1)
    assert "wall" not in read_rows()[0]


def test_a_shape_that_exceeds_the_free_memory_is_skipped():
    assert "GB of host memory" in run_command(
        f"{SPEED_COMMAND} --framework torch --shape 9999999x9999999"
    )
    assert ["skipped" in row for row in read_rows()] == [False, False, True, True]


def test_a_suppressed_keyboard_interrupt_still_stops_the_run(monkeypatch):
    def measure_case(*arguments, original=speed.measure_case):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    monkeypatch.setattr(speed, "measure_case", measure_case)
    assert "Interrupted after 1 of 4" in run_command(SPEED_COMMAND, status=130)


def test_an_interrupted_run_saves_its_finished_rows(monkeypatch):
    def measure_case(framework, case, dtype, pass_, *arguments, original=speed.measure_case):
        if pass_ == BACKWARD:
            raise KeyboardInterrupt
        return original(framework, case, dtype, pass_, *arguments)

    monkeypatch.setattr(speed, "measure_case", measure_case)
    assert "Interrupted after 1 of 4" in run_command(SPEED_COMMAND, status=130)
    assert len(read_rows()) == 1 and [path.name for path in Path().iterdir()] == ["out.json"]
    assert "did not finish" in run_command("report out.json")


@pytest.mark.parametrize(
    "text", ["my notes", STORED_RESULT_PATH.read_text()], ids=["text", "result"]
)
def test_a_file_is_replaced_only_with_force(text):
    command = f"{SPEED_COMMAND} --framework torch --pass forward"
    Path("out.json").write_text(text)
    assert "--force" in run_command(command, status=2)
    assert Path("out.json").read_text() == text
    run_command(f"{command} --force")
    previous = read_rows()
    assert "--force" in run_command(command, status=2)
    assert read_rows() == previous and len(previous) == 1


def test_two_runs_cannot_share_a_file(monkeypatch):
    def measure_case(*arguments, original=speed.measure_case):
        with (
            pytest.raises(UserError, match="--force"),
            results.reserve_output(Path("out.json"), False),
        ):
            pass
        return original(*arguments)

    monkeypatch.setattr(speed, "measure_case", measure_case)
    run_command(f"{SPEED_COMMAND} --framework torch --pass forward")
    assert len(read_rows()) == 1


@pytest.mark.parametrize("previous", [{}, {"out.json": "a previous run"}])
def test_a_run_without_rows_does_not_modify_the_directory(monkeypatch, previous):
    for name, text in previous.items():
        Path(name).write_text(text)
    monkeypatch.setattr(speed, "measure_case", lambda *_: signal.raise_signal(signal.SIGINT))
    run_command(f"{SPEED_COMMAND} --force", status=130)
    assert {path.name: path.read_text() for path in Path().iterdir()} == previous


def test_an_alias_does_not_hide_a_valid_choice():
    assert parse_choices("--activation", ["swish"], activations.ACTIVATIONS) == ["swish"]
    assert parse_choices("--activation", ["swish"], ACTIVATION_PARAMS) == ["silu"]


def test_rounds_interleave_the_providers(monkeypatch):
    monkeypatch.setattr(timing, "_MIN_ROUND_COUNT", 5)
    log = []
    timers = {name: lambda count, name=name: log.append(name) or 2.0 for name in "abc"}
    assert timing.run_interleaved(timers, 0) == {name: [2.0, 0.0] for name in "abc"}
    rounds = ["".join(log[i : i + 3]) for i in range(3, len(log), 3)]
    assert all(sorted(names) == list("abc") for names in rounds) and len(set(rounds)) > 1


def test_accuracy():
    baselines = "--peer in-place,jax.nn"
    run_command(f"accuracy --activation elu --dtype bf16 {baselines} --device cpu -o out.json")
    torch_row, jax_row = read_rows()
    assert max(torch_row["ulp"]["elukit"] + jax_row["ulp"]["elukit"]) <= 0.51
    assert torch_row["ulp"]["in-place"][1] > 100  # Its derivative is computed from the output.
    assert "Wrote out.png" in run_command("report out.json --plots .")


def test_float64_gelu_meets_the_contract():
    run_command("accuracy --activation gelu,gelu-tanh --dtype fp64 --framework jax -o out.json")
    assert [row.get("failed") for row in read_rows()] == [None, None]


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_activations(name, monkeypatch):
    monkeypatch.setattr(activations, "_COST_SHAPE", (4, 8))
    training = "--activation prelu,relu --seeds 1 --epochs 1"
    run_command(f"activations {training} --framework {name} {QUICK_OPTIONS}")
    actual = {(row["part"], row.get("activation")): row for row in read_rows()}
    for activation in ("prelu", "relu"):
        before, after = actual["digits", activation]["loss"][1]
        assert after < before
    assert actual["digits", "relu"]["dead"][1][-1] > actual["digits", "prelu"]["dead"][1][-1]
    assert np.allclose(actual["depth", "selu"]["variance"], 1, atol=0.15)
    if name == "torch":  # The plot does not depend on the framework.
        assert "Wrote out.png" in run_command("report out.json --plots .")


def test_models_skip_a_missing_package(monkeypatch):
    pytest.importorskip("rsl_rl")
    monkeypatch.setattr(
        models, "find_spec", lambda name: name != "transformers" and find_spec(name)
    )
    sizes = f"--training-rows 8 --inference-rows 4 --dtype fp32 {QUICK_OPTIONS}"
    assert "pip install transformers" in run_command(
        f"models --model rsl_rl,encodec --mode eager {sizes}"
    )
    providers = [set(row.get("wall", ())) for row in read_rows()]
    assert providers == [{"stock", "elukit"}] * 2 + [set()] * 4


def test_jax_models(monkeypatch):
    for module in (model_specs, jax_models):
        monkeypatch.setattr(module, "DEEP_WIDTHS", (16, 16, 16, 8))
        monkeypatch.setattr(module, "RSL_RL_WIDTHS", (12, 16, 4))
        monkeypatch.setattr(module, "SMALL_POLICY_WIDTHS", (12, 16, 4))
    sizes = f"--training-rows 8 --inference-rows 8 --dtype fp32 {QUICK_OPTIONS}"
    run_command(f"models --model jax-mlp,jax-small-mlp,flax-mlp {sizes}")
    assert [row["step"] for row in read_rows() if row["memory"]["elukit"]] == [
        *model_specs.STEPS
    ] * 3


@pytest.mark.parametrize(
    ("model", "modes"),
    [("rsl_rl", "vmap,jvp,new-rows"), *product(("apertus", "ppo", "gat", "unet"), ["eager"])],
)
def test_each_model_and_mode_is_timed(model, modes, monkeypatch):
    for size in ("UNET_EDGE_LENGTH", "PPO_ROLLOUT_LENGTH", "APERTUS_TOKEN_COUNT", "APERTUS_WIDTH"):
        monkeypatch.setattr(model_specs, size, 16)
    sizes = "--training-rows 16 --inference-rows 8"
    run_command(f"models --model {model} --mode {modes} {sizes} {QUICK_OPTIONS}")
    if reason := read_rows()[0].get("skipped"):
        pytest.skip(reason)
    actual = [(row["mode"], row["step"]) for row in read_rows() if "wall" in row]
    assert actual == list(product(modes.split(","), model_specs.STEPS))


@pytest.mark.parametrize(("model", "shape"), [("rl_games", [8, 108]), ("conv-stack", [1, 3, 4, 4])])
def test_each_provider_of_a_model_is_timed(model, shape, monkeypatch):
    monkeypatch.setitem(model_specs.LARGE_INPUTS, model, [shape])
    monkeypatch.setattr(torch, "compile", lambda module, **_: module)
    assert "speed-up over the eager baseline" in run_command(
        f"models --model {model} --mode peers {QUICK_OPTIONS}"
    )
    assert {"in place", "checkpoint", "elukit compiled"} < read_rows()[0]["memory"].keys()
    assert all(row["wall"].keys() == row["memory"].keys() for row in read_rows())


def test_routes():
    command = f"routes --shape 4x8 --framework torch --force {QUICK_OPTIONS}"
    uncompiled = [route for route in routes.TORCH_ROUTES if "compiled" not in route]
    output = run_command(f"{command} --function elu+bias --route {','.join(uncompiled)}")
    assert [row["route"] for row in read_rows() if "wall" in row] == uncompiled
    assert "dtensor" in output and not torch.distributed.is_initialized()
    functions = ",".join(routes.OTHER_FUNCTIONS)
    run_command(f"{command} --function {functions}")
    assert sum("wall" in row for row in read_rows()) == 2 * len(routes.OTHER_FUNCTIONS)
    run_command(f"{command} --function elu --route eager,subclass --kernels")
    assert ["wall" in row for row in read_rows()] == [True, False]
    run_command(f"{command} --function prelu --route vmap,double-backward")
    assert ["wall" in row for row in read_rows()] == [False, True]
    assert "rows and columns" in run_command("routes --shape 4", status=2)


def test_jax_routes_and_their_plot(monkeypatch):
    monkeypatch.setattr(jax_routes, "_LAYER_COUNT", 2)
    monkeypatch.setattr("jax.clear_caches", lambda: None)  # Later tests would compile again.
    run_command(
        f"routes --framework jax --shape 4x8 --function elu,pelu {QUICK_OPTIONS} -o out.svg"
    )
    assert [row["route"] for row in read_rows() if "wall" in row] == [*routes.JAX_ROUTES]
    assert "jax elu compile-time" in Path("out.svg").read_text()


def test_demo(monkeypatch):
    monkeypatch.setattr(cli, "_DEMO_CASE_SECONDS", 0)
    monkeypatch.setattr(cli, "_DEMO_STEP_SECONDS", 0)
    monkeypatch.setattr(cli, "DEFAULT_DTYPES", ["float32"])
    output = run_command("demo --shape 4x8 --device cpu")
    assert "jax.nn" in output and "in-place" in output and "worst ulp" in output
    assert "rsl_rl-layers" in output and "last loss" in output
    assert not list(Path().iterdir())


@pytest.mark.moves_to_gpu
def test_mlp(monkeypatch):
    pytest.importorskip("triton")
    if not torch.cuda.is_available():
        assert "No GPU is visible" in run_command("mlp", status=2)
        # Triton's interpreter replaces a stub driver.
        monkeypatch.setattr("elukit.bench.studies.host.open_stub_driver", lambda _: nullcontext())
    options = "" if torch.cuda.is_available() else "--stub-driver any"
    output = run_command(
        f"mlp {options} --network narrow --rows 2 --precision bf16 --peer eager --seconds 0"
    )
    assert all(word in output for word in ("narrow 2×3", "inference", "training", "peak MB"))


def test_host():
    assert "fused / baseline" in run_command(f"host {QUICK_OPTIONS}")
    assert {(row["route"], *row["wall"]) for row in read_rows()} == {("native", "stock", "elukit")}
    assert "cannot be used" in run_command("host --stub-driver no_such_module", status=2)


def test_gpu_modes(monkeypatch):
    inputs = {"rl_games": ([[8, 108]], "float32", model_specs.GPU_MODES)}
    monkeypatch.setattr(model_specs, "GPU_INPUTS", inputs)
    output = run_command(
        f"models --model rl_games --mode {','.join(model_specs.GPU_MODES)} {QUICK_OPTIONS}"
    )
    assert all(word in output for word in ("TF32", "autocast", "recompute=False"))
    assert [len(row["wall"]) for row in read_rows()] == [3] * 3


def run_without_module(module, *arguments):
    code = (
        f"import sys; sys.modules[{module!r}] = None; import elukit.bench.__main__ as m; m.main()"
    )
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


@pytest.mark.slow
def test_startup_with_one_framework_installed():
    process = run_without_module(
        "torch", "startup", "--repeats=1", "--device=cpu", "-o", "out.json"
    )
    assert process.returncode == 0, process.stderr
    [row] = read_rows()
    assert row["framework"] == "jax" and row["seconds"]["not cached"]["import framework"] > 0


def test_a_missing_extra_is_reported():
    process = run_without_module("typer", "--help")
    assert (
        process.returncode == 1
        and "'bench' extra" in process.stderr
        and process.stderr.count("\n") == 1
    )
    assert "'jax' extra" in run_without_module("jax", "demo", "--framework=jax").stderr


def test_the_gpu_suite_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="No GPU is visible to torch"):
        load_frameworks(["torch"], "gpu")


def test_the_jax_device_timer_runs_on_any_device():
    framework, case = load_cpu_framework("jax"), Case("", (4, 8))
    calls = framework.create_calls(
        case, "float32", case.create_inputs(), np.ones((4, 8)), dict.fromkeys(["elukit", "copy"])
    )
    assert all(timer(2) > 0 for timer in framework.create_device_timers(calls).values())


@pytest.mark.gpu
def test_a_gpu_gets_device_and_wall_time():
    output = run_command(SPEED_COMMAND.replace("cpu", "gpu"))
    assert "device time" in output and "wall time" in output
    assert all(set(row["device"]) == set(row["wall"]) for row in read_rows())
