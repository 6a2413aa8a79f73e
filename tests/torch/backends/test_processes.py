"""Threads, forks, the kernel cache, and what each import loads."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import elukit.torch as ek
from elukit.torch._base import internals, version_check


def run_python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    process = subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=240
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def test_concurrent_calls_from_many_list_threads():
    def train(seed):
        x = torch.randn(300 + seed, 400, generator=torch.Generator().manual_seed(seed))
        b = torch.zeros(400, requires_grad=True)
        y = ek.elu(x, bias=b)
        return y.detach(), torch.autograd.grad(y, b, x)[0]

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(train, range(24)))
    for seed, result in enumerate(results):
        torch.testing.assert_close(result, train(seed), rtol=2**-22, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc, and forks")
def test_the_kernels_start_no_threads_and_run_after_a_fork():
    run_python("""
        import multiprocessing, os, torch
        import elukit.torch as ek

        def list_threads():
            return set(os.listdir("/proc/self/task"))

        torch.set_num_threads(1)
        x = torch.randn(1000, 1000)
        ek.elu(x[:40])
        before = list_threads()
        expected = ek.elu(x)
        assert list_threads() <= before  # The compiler's thread may still have been exiting.
        torch.set_num_threads(3)
        x + 1
        before = list_threads()
        assert torch.equal(ek.elu(x), expected)
        assert list_threads() <= before and torch.get_num_threads() == 3

        def check_in_child():
            assert (ek.elu(x).numpy() == expected.numpy()).all()

        process = multiprocessing.get_context("fork").Process(target=check_in_child, daemon=True)
        process.start()
        process.join(60)
        assert process.exitcode == 0
    """)


FIRST_CALL = """
    import sys, torch
    import elukit.torch as ek
    assert not {"jax", "numba"} & set(sys.modules)
    print(ek.elu(torch.tensor([-1.0, 2.0], dtype=torch.float16).repeat(2**15))[:2].tolist())
"""
RESULT = "[-0.63232421875, 2.0]"


def run_with_cache(directory, code=FIRST_CALL, **environment):
    """Return the output of `code`, with Numba's log of each cache file that it loads or saves."""
    return run_python(code, NUMBA_CACHE_DIR=str(directory), NUMBA_DEBUG_CACHE="1", **environment)


@pytest.fixture(scope="module")
def populated_cache(tmp_path_factory):
    directory = tmp_path_factory.mktemp("numba_cache")
    assert run_with_cache(directory).count("data saved") == 1
    return directory


def test_a_corrupt_cache_file_is_replaced_and_then_loaded(populated_cache, tmp_path):
    shutil.copytree(populated_cache, tmp_path, dirs_exist_ok=True)
    for pattern, corrupt in [
        ("*.nbi", lambda data: data[: len(data) // 2]),
        ("*.nbc", lambda data: data[:1000] + bytes(500) + data[1500:]),
    ]:
        [path] = tmp_path.rglob(pattern)
        path.write_bytes(corrupt(path.read_bytes()))
        assert run_with_cache(tmp_path).endswith(RESULT)
    output = run_with_cache(tmp_path)
    assert (output.count("data loaded"), output.count("data saved")) == (1, 0)
    assert output.endswith(RESULT)


@pytest.mark.slow
def test_a_generic_processor_has_separate_cache_files_and_exact_float16(populated_cache, tmp_path):
    """The generic target has no instruction that converts float16."""
    shutil.copytree(populated_cache, tmp_path, dirs_exist_ok=True)
    checks = """
    import os, pathlib
    assert len([*pathlib.Path(os.environ["NUMBA_CACHE_DIR"]).rglob("*.nbi")]) == 2

    x = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    for negative_slope in (0.3, -300.0):
        with ek.backend("numba"):
            actual = ek.leaky_relu(x, negative_slope)
        expected = torch.where(x > 0, x, x.float() * negative_slope).half()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    """
    assert RESULT in run_with_cache(tmp_path, FIRST_CALL + checks, NUMBA_CPU_NAME="generic")


def test_the_kernels_run_with_no_writable_cache_and_with_numba_disable_jit(tmp_path):
    (tmp_path / "file").touch()
    environment = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"),
        "NUMBA_DISABLE_JIT": "1",
    }
    assert run_python(FIRST_CALL, **environment) == RESULT


@pytest.mark.skipif(sys.platform == "win32", reason="sends itself a POSIX signal")
def test_sigint_during_import_or_compilation_raises_and_later_calls_work(tmp_path):
    code = """
        import signal, sys, threading, torch
        import elukit.torch as ek

        def interrupt_at(name):
            def trace(frame, event, argument):
                if frame.f_code.co_name == name and "numba" in frame.f_code.co_filename:
                    sys.settrace(None)
                    threading.settrace(None)
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            sys.settrace(trace)
            threading.settrace(trace)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = torch.full((2**16,), -100.0)
        for function_name in ("<module>", "compile_extra"):
            interrupt_at(function_name)
            try:
                ek.elu(x)
            except KeyboardInterrupt:
                print("interrupted")
        print(ek.elu(x).mean().item())
    """
    assert run_python(code, NUMBA_CACHE_DIR=str(tmp_path)).split() == ["interrupted"] * 2 + ["-1.0"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_forks_before_the_first_call_and_during_compilation_and_a_native_sigint_handler():
    run_python("""
        import faulthandler, os, signal, tempfile, threading, time, torch
        import elukit.torch as ek

        def check_in_child(x, **arguments):
            if not (child := os.fork()):
                signal.alarm(120)
                os._exit(int((ek.elu(x, **arguments).numpy() != -1).any()))
            assert os.waitpid(child, 0)[1] == 0

        torch.set_num_threads(2)
        check_in_child(torch.full((2**20,), -100.0).add(1))  # `add` starts torch's threads.

        log = tempfile.TemporaryFile(buffering=0)
        faulthandler.register(signal.SIGINT, file=log)  # Python does not know of this handler.
        x = torch.full((512, 512), -100.0)
        ek.elu(x)
        signal.raise_signal(signal.SIGINT)
        assert log.tell() > 0

        from numba.core.compiler_lock import global_compiler_lock

        def hold_lock():
            with global_compiler_lock:
                is_held.set()
                time.sleep(0.3)

        is_held = threading.Event()
        threading.Thread(target=hold_lock).start()
        is_held.wait()
        check_in_child(x, bias=x[0])
    """)


def test_without_a_usable_numba_a_fused_model_warns_once_and_runs_the_native_operator():
    assert "2.99" in run_python("""
        import warnings, numpy, torch
        numpy.__version__ = "2.99.0"
        import elukit.torch as ek

        ek.fuse(model := torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.ELU()))
        x = torch.randn(4096, 32)
        with warnings.catch_warnings(record=True, action="always") as warned:
            torch.testing.assert_close(model(x), torch.nn.functional.elu(model[0](x)))
            assert model(x).grad_fn.name() == "EluBackward0"
        assert len(warned) == 1
        print(*[entry.reason for entry in ek.fuse(model)])
    """)


def test_a_missing_private_name_fails_at_import_and_names_the_versions():
    message = run_python("""
        import torch
        del torch._C._autograd._top_saved_tensors_default_hooks
        try:
            import elukit.torch
        except ImportError as error:
            print(error)
    """)
    assert torch.__version__ in message and "_top_saved_tensors_default_hooks" in message


def test_every_private_name_of_torchs_core_is_checked_at_import():
    source = Path(internals.__file__).read_text("utf-8")
    used_names = set(re.findall(r"(?:\b_C|_functorch|frames)\.(?:_\w+\.)?(\w+)\b(?!\.)", source))
    listed_names = " ".join(
        [*version_check.PRIVATE_NAMES.values(), version_check.CUDA_NAMES]
    ).split()
    assert (
        used_names - {*listed_names, "_functorch", "eval_frame", "_FrameAction", "SKIP", "_dynamo"}
        == set()
    )


def test_small_float32_calls_do_not_import_numba():
    run_python("""
        import sys, torch
        from torch import nn
        import elukit.torch as ek

        x, w = torch.randn(2, 512, requires_grad=True), torch.ones(512, requires_grad=True)
        model = nn.Sequential(nn.Linear(512, 512), nn.ELU(), nn.PReLU(), nn.LeakyReLU(), nn.GELU())
        ek.fuse(model)
        for function in (ek.elu, ek.selu, ek.celu, ek.leaky_relu, ek.elu_plus_one):
            function(model(x), bias=w, residual=x).sum().backward()
        torch.vmap(ek.elu)(ek.relu(x) + ek.prelu(x, w))
        assert "numba" not in sys.modules
    """)


@pytest.mark.parametrize(
    ("module", "absent"),
    [("elukit", {"numpy", "scipy", "torch", "jax"}), ("elukit.jax", {"torch", "numba", "flax"})],
)
def test_an_import_loads_no_unneeded_library(module, absent):
    assert not absent & set(
        run_python(f"import sys, {module}; {module}.elu; print(*sys.modules)").split()
    )


@pytest.mark.parametrize("extra", ["torch", "jax"])
def test_a_missing_extra_is_named(extra):
    assert f"'{extra}' extra" in run_python(f"""
        import sys
        sys.modules["{extra}"] = None
        try:
            import elukit.{extra}
        except ImportError as error:
            print(error)
    """)
