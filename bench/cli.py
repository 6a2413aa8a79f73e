"""The commands and their options."""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from typer import Argument, Option
from typer.core import TyperGroup

import elukit

from . import options, runner
from .harness import results
from .harness.cases import (
    ACTIVATION_PARAMS,
    BASELINES,
    DEFAULT_DTYPES,
    FORCED_KERNELS,
    ITEMSIZE,
    PASSES,
    SUITES,
    SUITES_WITHOUT_COMPILE,
)
from .harness.errors import UserError
from .harness.framework import FRAMEWORKS, Framework, load_frameworks
from .report import compare, markdown, terminal
from .report.rows import list_measured_rows
from .report.table import format_setup
from .report.terminal import print_message
from .studies import (
    STUDIES,
    accuracy,
    activations,
    create_result_tables,
    host,
    mlp,
    model_specs,
    models,
    routes,
    sizes,
    speed,
    startup,
)

_DEMO_CASE_SECONDS, _DEMO_STEP_SECONDS = 0.4, 4.0


class _CommandGroup(TyperGroup):
    """Prints a `UserError` or an `OSError` without a traceback, and exits with status 2."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except (UserError, OSError) as error:
            print_message(f"Error: {error}")
            raise typer.Exit(2) from error


app = typer.Typer(
    cls=_CommandGroup,
    help="Measure elukit's speed and accuracy on this machine.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _create_choice_option(
    choices: Collection[str], default: Collection[str] | None = None, *flags: str, note: str = ""
) -> Any:
    """Return an option that yields a validated list of `choices`. By default it yields all."""

    def parse_values(parameter: typer.CallbackParam, values: list[str]) -> list[str]:
        return options.parse_choices(parameter.opts[0], values, choices)

    return Option(
        *flags,
        default_factory=lambda: [*(choices if default is None else default)],
        show_default="all" if default is None else ", ".join(default) or False,
        callback=parse_values,
        metavar="NAME",
        help=f"Any of {', '.join(choices)}. {note}",
    )


def _create_dtype_option(default: Collection[str] | None) -> Any:
    return _create_choice_option(ITEMSIZE, default, note="Also fp32, bf16 and so on.")


def _create_function_option(choices: Collection[str], description: str) -> Any:
    help_text = f"Any of {', '.join(choices)}. Or your own {description}, as MODULE:FUNCTION."
    return Option(metavar="NAME", help=help_text)


def _parse_device(value: str) -> str:
    return options.parse_choice("--device", value, ("auto", "cpu", "gpu"))


Names = list[str]
Counts = list[int] | None
Frameworks = Annotated[Names, _create_choice_option(FRAMEWORKS, (), note="Default: all installed.")]
Passes = Annotated[Names, _create_choice_option(PASSES, None, "--pass")]
Baselines = Annotated[Names | None, _create_function_option(BASELINES, "function")]
Activations = Annotated[
    Names | None, _create_function_option(ACTIVATION_PARAMS, "@elukit.activation")
]
Device = Annotated[str, Option(callback=_parse_device, help="cpu, gpu, or auto to prefer a GPU.")]
Seconds = Annotated[float, Option(min=0, max=3600, help="The measuring time for each case.")]
StubDriver = Annotated[
    str, Option(metavar="MODULE", help="Without a GPU: a module that stubs the CUDA driver.")
]
Outputs = Annotated[
    list[Path] | None,
    Option(
        "--output", "-o", dir_okay=False, help="A .json, .csv, .png, .svg or .pdf file. May repeat."
    ),
]
Force = Annotated[bool, Option("--force", help="Replace an output file that exists.")]
Label = Annotated[str, Option(help="A name for this run, shown in its reports and plots.")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        terminal.stdout_console.print(f"elukit {elukit.__version__}")
        raise typer.Exit


@app.callback()
def _configure_console(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    terminal.enable_ascii_fallback()


class Plan(NamedTuple):
    frameworks: Sequence[Framework]
    jobs: Sequence[results.Job]
    #: The result's name, if it is not the study's.
    name: str = ""


def _register_study(plan_study: Callable[..., Plan]) -> None:
    """Register `plan_STUDY` as the command STUDY, with --label, --output and --force added."""
    study = plan_study.__name__.removeprefix("plan_")

    def run_command(
        *, label: Label = "", output: Outputs = None, force: Force = False, **arguments: Any
    ) -> None:
        plan = plan_study(**arguments)
        result = results.create_result(study, plan.name or study, plan.frameworks, label)
        outputs = output or [Path(f"elukit-{result['name']}.json")]
        runner.run_study(result, plan.jobs, outputs, force)

    study_params, shared_params = (
        [*inspect.signature(function).parameters.values()] for function in (plan_study, run_command)
    )
    signature = inspect.Signature(study_params + shared_params[:-1])  # Without **arguments.
    run_command.__signature__ = signature  # type: ignore[attr-defined]
    app.command(study, help=plan_study.__doc__)(run_command)


@_register_study
def plan_speed(
    *,
    suite: Annotated[str, Argument(help=f"One of {', '.join(SUITES)}.")] = "",
    shape: Annotated[Names | None, Option(help="Your own shape instead, such as 4096x512.")] = None,
    dim: Annotated[int, Option(help="With --shape: the axis of the bias.")] = -1,
    bias: Annotated[bool, Option(help="With --shape: add a bias.")] = True,
    residual: Annotated[bool, Option(help="With --shape: add a residual.")] = False,
    activation: Activations = None,
    dtype: Annotated[Names, _create_dtype_option(())],
    pass_: Passes,
    peer: Baselines = None,
    workload: Annotated[Names | None, Option(help="Only workloads whose name has this.")] = None,
    framework: Frameworks,
    device: Device = "auto",
    seconds: Seconds = 0.3,
) -> Plan:
    """Time the activation against its baselines and a copy. The default suite is workloads."""
    functions = options.parse_activations(activation)
    if shape and suite:
        raise UserError("Give a suite or --shape, not both.")
    if shape:
        suite, cases = "custom", []
        for parsed in options.parse_shapes(shape):
            if not -len(parsed) <= dim < len(parsed):
                raise UserError(f"--dim {dim} is out of range for the shape {parsed}.")
            operands = {"dim": dim, "has_bias": bias, "has_residual": residual}
            cases += options.create_cases(suite, [parsed], functions, **operands)
    elif (dim, bias, residual) != (-1, True, False):
        raise UserError("--dim, --no-bias and --residual need --shape.")
    elif any(functions.values()):
        raise UserError("--activation MODULE:FUNCTION needs --shape.")
    else:
        suite = options.parse_choice("the suite", suite or "workloads", SUITES)
        cases = [case for case in SUITES[suite] if not functions or case.activation in functions]
    cases = options.filter_workloads(cases, workload) if workload else cases
    defaults = [b for b in BASELINES if b != "compile" or suite not in SUITES_WITHOUT_COMPILE]
    baselines = options.parse_baselines(peer, defaults)
    frameworks = load_frameworks(framework, "gpu" if (suite, device) == ("gpu", "auto") else device)
    jobs = speed.create_jobs(frameworks, cases, dtype, pass_, baselines, seconds)
    return Plan(frameworks, jobs, suite)


@_register_study
def plan_sizes(
    *,
    width: Annotated[int, Option(min=1, help="The column count. The row count doubles.")] = 256,
    smallest: Annotated[int, Option(min=1, help="The minimum element count.")] = 2**10,
    largest: Annotated[int, Option(min=1, help="The maximum element count.")] = 2**24,
    bias: Annotated[bool, Option(help="Add a bias.")] = True,
    activation: Activations = None,
    dtype: Annotated[Names, _create_dtype_option(["float32"])],
    pass_: Passes,
    peer: Baselines = None,
    framework: Frameworks,
    device: Device = "auto",
    seconds: Seconds = 1.0,
) -> Plan:
    """Sweep the size: GB/s against a copy's, the fastest provider, and the break-even sizes."""
    shapes = sizes.list_shapes(width, smallest, largest)
    functions = options.parse_activations(activation)
    cases = options.create_cases("sizes", shapes, functions, has_bias=bias)
    baselines = options.parse_baselines(peer, BASELINES) | {FORCED_KERNELS: None}
    frameworks = load_frameworks(framework, device)
    return Plan(frameworks, speed.create_jobs(frameworks, cases, dtype, pass_, baselines, seconds))


@_register_study
def plan_models(
    *,
    model: Annotated[Names, _create_choice_option(model_specs.MODELS)],
    mode: Annotated[Names, _create_choice_option(model_specs.MODES, model_specs.DEFAULT_MODES)],
    dtype: Annotated[Names, _create_dtype_option(DEFAULT_DTYPES)],
    training_rows: Annotated[Counts, Option(min=1, help="The MLPs' training batch.")] = None,
    inference_rows: Annotated[Counts, Option(min=1, help="The MLPs' inference batch.")] = None,
    samples: Annotated[Counts, Option(min=1, help="The length of EnCodec's input.")] = None,
    sequences: Annotated[Counts, Option(min=1, help="Apertus's batch, of 512 tokens each.")] = None,
    framework: Frameworks,
    device: Device = "auto",
    seconds: Seconds = 4.0,
) -> Plan:
    """Time models' training and inference steps with and without elukit, with peak memory."""
    batch_sizes, frameworks = (1, 24, 64, 256, 4096), load_frameworks(framework, device)
    lengths = {
        "training": training_rows or (*batch_sizes, 24576),
        "inference": inference_rows or batch_sizes,
        "encodec": samples or (320, 24000),
        "apertus": sequences or (1,),
    }
    return Plan(frameworks, models.create_jobs(frameworks, model, mode, dtype, lengths, seconds))


@_register_study
def plan_routes(
    *,
    function: Annotated[Names, _create_choice_option(routes.FUNCTIONS)],
    route: Annotated[Names, _create_choice_option(routes.ROUTES, ())],
    shape: Annotated[Names | None, Option(help="Rows and columns, such as 4096x512.")] = None,
    dtype: Annotated[Names, _create_dtype_option(["float32"])],
    kernels: Annotated[bool, Option("--kernels", help="Force the kernels at every size.")] = False,
    framework: Frameworks,
    device: Device = "auto",
    seconds: Seconds = 1.0,
) -> Plan:
    """Time one activation against the native one under compile, torch.func, fuse and more."""
    shapes = options.parse_shapes(shape) or routes.DEFAULT_SHAPES
    if any(len(parsed) != 2 for parsed in shapes):
        raise UserError("--shape takes rows and columns here, such as 4096x512.")
    frameworks = load_frameworks(framework, device)
    jobs = routes.create_jobs(frameworks, function, route, shapes, dtype, kernels, seconds)
    return Plan(frameworks, jobs)


@_register_study
def plan_host(
    context: typer.Context,
    stub_driver: StubDriver = "",
    device: Device = "auto",
    seconds: Seconds = 1.0,
) -> Plan:
    """Time a fused module's host overhead, with the native operator and with a Triton launch."""
    context.with_resource(host.open_stub_driver(stub_driver))
    frameworks = load_frameworks(["torch"], "cpu" if stub_driver else device)
    return Plan(frameworks, host.create_jobs(frameworks[0], bool(stub_driver), seconds))


@_register_study
def plan_mlp(
    context: typer.Context,
    network: Annotated[
        Names, _create_choice_option(model_specs.MLP_WIDTHS, ["rsl_rl", "rl_games"])
    ],
    precision: Annotated[Names, _create_choice_option(mlp.PRECISIONS)],
    peer: Annotated[Names, _create_choice_option(mlp.BASELINES)],
    rows: Annotated[Counts, Option(min=1, max=2**24, help="Default: 4096, 24576, 131072.")] = None,
    stub_driver: StubDriver = "",
    seconds: Seconds = 1.0,
) -> Plan:
    """Time the fused MLP's Triton kernels on a GPU, against eager PyTorch and torch.compile."""
    context.with_resource(host.open_stub_driver(stub_driver))
    frameworks = load_frameworks(["torch"], "cpu" if stub_driver else "gpu")
    row_counts = rows or (4096, 24576, 131072)
    jobs = mlp.create_jobs(frameworks[0], network, precision, row_counts, peer, seconds)
    return Plan(frameworks, jobs)


@_register_study
def plan_startup(
    *,
    repeats: Annotated[int, Option(min=1, help="The process count for each measurement.")] = 3,
    framework: Frameworks,
    device: Device = "auto",
) -> Plan:
    """Time the imports and the first call in a new process, with and without cached kernels."""
    frameworks = load_frameworks(framework, device)
    return Plan(frameworks, startup.create_jobs(frameworks, repeats))


@_register_study
def plan_accuracy(
    *,
    activation: Annotated[Names, _create_choice_option(ACTIVATION_PARAMS)],
    dtype: Annotated[Names, _create_dtype_option(None)],
    peer: Baselines = None,
    framework: Frameworks,
    device: Device = "auto",
) -> Plan:
    """Measure the ulp error of the value and the derivative, for elukit and the baselines."""
    baselines = options.parse_baselines(peer, BASELINES)
    frameworks = load_frameworks(framework, device)
    return Plan(frameworks, accuracy.create_jobs(frameworks, activation, dtype, baselines))


@_register_study
def plan_activations(
    *,
    activation: Annotated[Names, _create_choice_option(activations.ACTIVATIONS)],
    seeds: Annotated[int, Option(min=1, help="Networks trained for each activation.")] = 5,
    epochs: Annotated[int, Option(min=1, help="Passes over the digits.")] = 30,
    framework: Frameworks,
    device: Device = "auto",
    seconds: Seconds = 2.0,
) -> Plan:
    """Compare ELU and SELU with other activations: cost, training, and moments by depth."""
    frameworks = load_frameworks(framework, device)
    return Plan(frameworks, activations.create_jobs(frameworks, activation, seeds, epochs, seconds))


@app.command("demo")
def run_demo(
    *,
    shape: Annotated[str, Option(help="The default is a layer of rsl_rl's update.")] = "24576x512",
    framework: Frameworks,
    device: Device = "auto",
) -> None:
    """Compare fused bias + ELU with the baselines in error and speed, then train a model."""
    cases = options.create_cases("demo", options.parse_shapes([shape]), {})
    frameworks = load_frameworks(framework, device)
    baselines = options.parse_baselines(["eager,in-place,jax.nn"], ())
    jobs = speed.create_jobs(
        frameworks, cases, DEFAULT_DTYPES, PASSES, baselines, _DEMO_CASE_SECONDS
    )
    runner.run_study(results.create_result("demo", "demo", frameworks, ""), jobs, (), False)
    job = models.create_demo_job(frameworks[0], math.prod(cases[0].shape[:-1]), _DEMO_STEP_SECONDS)
    runner.run_study(results.create_result("models", "demo", frameworks[:1], ""), [job], (), False)


@app.command("report")
def report_results(
    files: Annotated[list[Path], Argument(help="Result files.")],
    plots: Annotated[Path | None, Option(file_okay=False, help="A directory for plots.")] = None,
    page: Annotated[
        list[Path] | None, Option(dir_okay=False, help="A Markdown page to fill or create.")
    ] = None,
    output: Outputs = None,
    force: Force = False,
) -> None:
    """Print results again, write them as CSV or plots, and fill the blocks of a Markdown page."""
    reports, plot_paths = {}, {}
    for path in dict.fromkeys(files):
        if path.stem in reports and (plots or page):
            raise UserError("--plots and --page need result files with distinct names.")
        result = results.load_result(path)
        with _report_malformed(path):
            tables, footnote = create_result_tables(result), format_setup(result)
        reports[path.stem if plots or page else str(path)] = result, tables
        terminal.stdout_console.rule(style="dim")
        terminal.print_tables(tables, footnote)
        if plots and STUDIES[result["study"]].draw_plot and list_measured_rows(result):
            plot_paths[path.stem] = plots / f"{path.stem}.png"
            with _report_malformed(path):
                runner.write_output(plot_paths[path.stem], [result])
            print_message(f"Wrote {plot_paths[path.stem]}")
    with ExitStack() as stack, _report_malformed(*files):
        for path in dict.fromkeys(output or ()):
            stack.enter_context(results.reserve_output(path, force))
        for path in dict.fromkeys(output or ()):
            runner.write_output(path, [result for result, _ in reports.values()])
            print_message(f"Wrote {path}")
    for path in page or ():
        with _report_malformed(*files):
            unmatched = markdown.update_page(path, reports, plot_paths)
        for name in dict.fromkeys(unmatched):
            print_message(f"{path}: no file was given for {name!r}, so its blocks are unchanged.")
        print_message(f"Wrote {path}")


@app.command("compare")
def compare_results(
    a: Annotated[Path, Argument(help="A result file: the baseline.")],
    b: Annotated[Path, Argument(help="Another, of the same study.")],
) -> None:
    """Compare two machines, versions or commits, and mark the changes that exceed the noise."""
    result_a, result_b = results.load_result(a), results.load_result(b)
    with _report_malformed(a, b):
        tables = compare.create_comparison_tables(result_a, result_b)
        footnotes = f"A is {a}: {format_setup(result_a)}", f"B is {b}: {format_setup(result_b)}"
    terminal.print_tables(tables, *footnotes)


@contextmanager
def _report_malformed(*paths: Path) -> Iterator[None]:
    """Turn the errors that missing or mistyped fields cause into a `UserError` for `paths`."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"{' or '.join(map(str, paths))} is malformed: {error!r}") from error
