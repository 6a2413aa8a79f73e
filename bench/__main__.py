"""The entry point. It reports a missing dependency in one line, without a traceback."""

import sys
from importlib.util import find_spec


def main() -> None:
    for module in ("cpuinfo", "matplotlib", "psutil", "rich", "sklearn", "typer"):
        if find_spec(module) is None:
            sys.exit(
                f"elukit-bench needs {module}. It comes with elukit's 'bench' extra: "
                "run pip install '.[bench]' in a clone of elukit."
            )
    from .cli import app

    app(prog_name="elukit-bench")


if __name__ == "__main__":
    main()
