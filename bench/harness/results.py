"""Result files: JSON with one row per case, and the run's metadata."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import cpuinfo

import elukit

from .errors import CaseFailed, CaseSkipped, UserError
from .framework import Framework

FORMAT_VERSION = 1
TOOL_NAME = "elukit-bench"
#: Stored in place of infinity and NaN, which JSON cannot represent.
NON_FINITE_VALUE = 1e300

Row = dict[str, Any]
Result = dict[str, Any]

#: Environment variables that affect the measurements. They are recorded with the command.
_RECORDED_VARIABLES = ("THP_MEM_ALLOC_ENABLE", "OMP_NUM_THREADS", "XLA_FLAGS")

_PACKAGES = {
    "torch": ("torch", "numba", "triton"),
    "jax": ("jax", "flax"),
    "models": ("rsl-rl-lib", "transformers", "stable-baselines3", "torch_geometric", "monai"),
}


class Job(NamedTuple):
    #: The fields that identify the case.
    row: Row
    #: Returns the measured fields.
    measure: Callable[[], Row]

    def run(self) -> Row:
        try:
            return self.row | self.measure()
        except CaseSkipped as error:
            return self.row | {"skipped": str(error)}
        except CaseFailed as error:
            return self.row | {"failed": str(error)}


def create_result(study: str, name: str, frameworks: Sequence[Framework], label: str) -> Result:
    """Return a result that has no rows yet."""
    components = [study, *(framework.name for framework in frameworks)]
    packages = [package for component in components for package in _PACKAGES.get(component, ())]
    variables = [f"{key}={os.environ[key]}" for key in _RECORDED_VARIABLES if key in os.environ]
    return {
        "tool": TOOL_NAME,
        "format": FORMAT_VERSION,
        "study": study,
        "name": name,
        "label": label,
        "commit": _get_commit(),
        "command": shlex.join([*variables, TOOL_NAME, *sys.argv[1:]]),
        "date": date.today().isoformat(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _get_cpu_name(),
        "devices": {
            f.name: {"gpu": f.gpu_name or None, "threads": f.thread_count} for f in frameworks
        },
        "versions": {
            "python": platform.python_version(),
            "elukit": elukit.__version__,
            **{name: d.version for name in packages for d in metadata.distributions(name=name)},
        },
        "warnings": [],
        "complete": False,
        "rows": [],
    }


def load_result(path: Path) -> Result:
    """Read a result file. Raise `UserError` if it is invalid or has another format version."""
    try:
        result = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        if path.suffix.lower() == ".csv":
            raise UserError(f"{path} is CSV, which is not read back. Use the JSON.") from error
        position = f"line {error.lineno}, column {error.colno}"
        raise UserError(f"{path} is not valid JSON at {position}: {error.msg}.") from error
    except (ValueError, RecursionError):
        result = None
    if not (isinstance(result, dict) and result.get("tool") == TOOL_NAME):
        raise UserError(f"{path} is not an {TOOL_NAME} result file.")
    if result.get("format") != FORMAT_VERSION:
        hint = f"This version reads format {FORMAT_VERSION}. Upgrade elukit to read a newer one."
        raise UserError(f"{path} has format {result.get('format')!r}. {hint}")
    return result


@contextmanager
def reserve_output(path: Path, force: bool) -> Iterator[None]:
    """Reserve `path` for one run by creating it empty. An existing file requires `force`."""
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.touch(exist_ok=False)
        is_new = True
    except FileExistsError as error:
        if not force:
            hint = "Choose another --output, or pass --force to replace it."
            raise UserError(f"{path} exists. {hint}") from error
        is_new = False
    try:
        yield
    finally:
        if is_new and target.exists() and not target.stat().st_size:
            target.unlink()


def encode_json(result: Result) -> bytes:
    """Serialize `result` with one row per line."""
    header = json.dumps({k: v for k, v in result.items() if k != "rows"}, indent=1)
    rows = ",\n".join(json.dumps(row, separators=(",", ":")) for row in result["rows"])
    return f'{header[:-2]},\n "rows": [\n{rows}\n]}}\n'.encode()


def write_atomically(path: Path, data: bytes) -> None:
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary_path.write_bytes(data)
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def round_floats(value: Any) -> Any:
    """Round every float to four significant digits. Infinity and NaN become NON_FINITE_VALUE."""
    if isinstance(value, dict):
        return {key: round_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [round_floats(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.4g}") if abs(value) < NON_FINITE_VALUE else NON_FINITE_VALUE
    return value


def _get_commit() -> str | None:
    """Return elukit's commit, if it runs from a clone or was installed from a git URL."""
    source = Path(elukit.__file__).resolve()

    def run_git(*arguments: str) -> str:
        command = ["git", "-C", str(source.parent), *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    # An installed copy may be inside another project's repository, which does not track it.
    if shutil.which("git") and run_git("ls-files", source.name):
        has_edits = bool(run_git("status", "--porcelain", ":/*.py"))
        return run_git("rev-parse", "--short", "HEAD") + " with edits" * has_edits
    for distribution in metadata.distributions(name="elukit"):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id", "")[:7] or None
    return None


@cache
def _get_cpu_name() -> str:
    return str(cpuinfo.get_cpu_info().get("brand_raw", platform.machine()))
