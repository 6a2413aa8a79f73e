"""ELU and SELU against other activations: cost, training on digits, and moments by depth."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise, product
from typing import Any

import numpy as np

from ..harness.cases import BACKWARD, PASSES
from ..harness.framework import Framework
from ..harness.results import Job, Row
from ..report import plot
from ..report.table import Table, format_number, format_series, get_display_name

_ELUKIT_ACTIVATIONS = ("elu", "selu", "leaky_relu", "prelu")
ACTIVATIONS = (*_ELUKIT_ACTIVATIONS, "relu", "tanh", "sigmoid", "gelu", "swish", "mish")

# The hyperparameters of Clevert, Unterthiner and Hochreiter (2015).
_WIDTHS, _LEARNING_RATE, _BATCH_SIZE = (64, *[128] * 8, 10), 0.01, 64
_NEGATIVE_SLOPE = 0.1
_COST_SHAPE = (4096, 512)


def create_jobs(
    frameworks: Sequence[Framework],
    names: Sequence[str],
    seed_count: int,
    epoch_count: int,
    seconds: float,
) -> list[Job]:
    """Every framework is timed, and the last one runs the other two parts."""
    jobs, last = [], frameworks[-1]
    for framework, pass_ in product(frameworks, PASSES):
        row = {"part": "cost", "framework": framework.name, "pass": pass_}
        jobs.append(Job(row, partial(_measure_cost, framework, names, pass_, seconds)))
    for name in names:
        row = {"part": "digits", "framework": last.name, "activation": name}
        jobs.append(Job(row, partial(_train_on_digits, last, name, seed_count, epoch_count)))
    for name in ("selu", "elu", "relu"):
        row = {"part": "depth", "framework": last.name, "activation": name}
        jobs.append(Job(row, partial(_measure_moments, last, name)))
    return jobs


def _get_activation(framework: Framework, name: str) -> Any:
    if name == "leaky_relu":
        return partial(framework.elukit.leaky_relu, negative_slope=_NEGATIVE_SLOPE)
    if name == "gelu" and framework.name == "jax":  # Its default is the tanh approximation.
        return partial(framework.native.gelu, approximate=False)
    module = framework.elukit if name in _ELUKIT_ACTIVATIONS else framework.native
    return getattr(module, "silu" if name == "swish" else name)


def _sample_weights(rng: np.random.Generator, name: str, fan_in: int, fan_out: int) -> Any:
    """Sample with variance 2 / fan_in, or with the 1 / fan_in that SELU requires."""
    return rng.normal(0, np.sqrt((1 if name == "selu" else 2) / fan_in), (fan_in, fan_out))


def _measure_cost(framework: Framework, names: Sequence[str], pass_: str, seconds: float) -> Row:
    x = framework.create_random(_COST_SHAPE, 0)
    prelu_weight = framework.from_numpy(np.array(_NEGATIVE_SLOPE))
    grad = framework.create_random(_COST_SHAPE, 1) if pass_ == BACKWARD else None
    functions: dict[str, Callable[..., Any]] = {n: _get_activation(framework, n) for n in names}
    functions |= {f"stock {n}": getattr(framework.native, n) for n in ("elu", "selu") if n in names}
    calls = {
        name: framework.create_call(function, [x, prelu_weight] if name == "prelu" else [x], grad)
        for name, function in functions.items()
    }
    framework.warm_up(calls)
    return {"elements": math.prod(x.shape), "wall": framework.measure_wall_times(calls, seconds)}


def _train_on_digits(framework: Framework, name: str, seed_count: int, epoch_count: int) -> Row:
    """Return the minimum, median and maximum of each curve over the seeds, from epoch 0."""
    from sklearn.datasets import load_digits  # Slow to import, and used only here.
    from sklearn.preprocessing import scale

    pixels, labels = load_digits(return_X_y=True)
    dataset = scale(pixels), np.eye(10)[labels]
    activate, params_per_layer = _get_activation(framework, name), 3 if name == "prelu" else 2

    def run_network(weights: list[Any], x: Any, targets: Any) -> tuple[Any, list[Any], list[Any]]:
        """Return the loss, and each hidden layer's pre-activation and activation output."""
        preacts, postacts = [], [x]
        for i in range(0, len(weights) - 2, params_per_layer):
            preacts.append(postacts[-1] @ weights[i] + weights[i + 1])
            postacts.append(activate(preacts[-1], *weights[i + 2 : i + params_per_layer]))
        scores = framework.native.log_softmax(postacts[-1] @ weights[-2] + weights[-1], -1)
        return -(scores * targets).sum() / len(targets), preacts, postacts[1:]

    def compute_statistics(weights: list[Any]) -> tuple[float, float, float]:
        loss, *layers = run_network(weights, *map(framework.from_numpy, dataset))
        preacts, postacts = (np.hstack([*map(framework.to_numpy, arrays)]) for arrays in layers)
        # A unit is dead if its output is nearly constant over the training set.
        is_dead = np.ptp(postacts, axis=0) <= 1e-3 * np.ptp(preacts, axis=0)
        return np.median(postacts.mean(0)), is_dead.mean(), float(framework.to_numpy(loss))

    update_weights = framework.create_sgd_step(lambda *args: run_network(*args)[0], _LEARNING_RATE)
    curves = []
    for seed in range(seed_count):
        rng, weights = np.random.default_rng(seed), []
        for fan_in, fan_out in pairwise(_WIDTHS):
            matrix = _sample_weights(rng, name, fan_in, fan_out)
            layer = matrix, np.zeros(fan_out), np.full(fan_out, _NEGATIVE_SLOPE)
            weights += [framework.from_numpy(values) for values in layer[:params_per_layer]]
        weights = weights[: len(weights) + 2 - params_per_layer]  # The output layer has no PReLU.
        curves.append([compute_statistics(weights)])
        for _ in range(epoch_count):
            order = rng.permutation(len(labels))[: len(labels) // _BATCH_SIZE * _BATCH_SIZE]
            for batch in order.reshape(-1, _BATCH_SIZE):
                x, targets = (framework.from_numpy(array[batch]) for array in dataset)
                weights = update_weights(weights, x, targets)
            curves[-1].append(compute_statistics(weights))
    mean, dead, loss = np.percentile(curves, (0, 50, 100), axis=0).transpose(2, 0, 1).tolist()
    return {"seeds": seed_count, "mean": mean, "dead": dead, "loss": loss}


def _measure_moments(framework: Framework, name: str) -> Row:
    """Pass standard normal inputs through 32 untrained layers of 512 units."""
    rng, activate = np.random.default_rng(0), _get_activation(framework, name)
    y, means, variances = framework.from_numpy(rng.normal(size=(1024, 512))), [], []
    for _ in range(32):
        y = activate(y @ framework.from_numpy(_sample_weights(rng, name, 512, 512)))
        means.append(framework.to_numpy(y).mean())
        variances.append(framework.to_numpy(y).var())
    return {"mean": means, "variance": variances}


def _split_parts(rows: list[Row]) -> list[list[Row]]:
    return [[row for row in rows if row["part"] == part] for part in ("cost", "digits", "depth")]


def create_tables(rows: list[Row]) -> Iterator[Table]:
    cost_rows, digit_rows, depth_rows = _split_parts(rows)
    numel = cost_rows[0]["elements"]
    records = [
        {"activation": get_display_name(name)}
        | {format_series(row): f"{row['wall'][name][0] / numel * 1e9:.3g}" for row in cost_rows}
        for name in cost_rows[0]["wall"]
    ]
    yield Table("cases", f"Nanoseconds per element, at {numel:,}", records)
    if digit_rows:
        epoch_count = len(digit_rows[0]["loss"][0]) - 1
        early_epoch = -(-epoch_count // 6)
        records = [
            {
                "activation": row["activation"],
                "median unit's mean": f"{row['mean'][1][-1]:.3f}",
                "dead": f"{row['dead'][1][-1]:.1%}",
                f"loss at {early_epoch}": f"{row['loss'][1][early_epoch]:.3g}",
                "loss (range)": "{1:.3g} ({0:.3g} to {2:.3g})".format(
                    *np.array(row["loss"])[:, -1]
                ),
            }
            for row in digit_rows
        ]
        title = f"Digits after {epoch_count} epochs: median of {digit_rows[0]['seeds']} seeds"
        yield Table("summary", title, records)
    records = [
        {"activation": row["activation"], "mean": f"{row['mean'][-1]:.3f}"}
        | {"variance": format_number(row["variance"][-1])}
        for row in depth_rows
    ]
    yield Table("cases", "After 32 untrained layers", records)


def draw_plot(figure: Any, rows: list[Row]) -> str:
    figure.set_size_inches(11, 7)
    (mean, dead, loss), (cost, depth_mean, variance) = figure.subplots(2, 3)
    cost_rows, digit_rows, depth_rows = _split_parts(rows)
    names = dict.fromkeys(row["activation"] for row in digit_rows + depth_rows)
    styles = {name: {"color": f"C{i}", "label": name} for i, name in enumerate(names)}
    cost_rows = [row for row in cost_rows if row["pass"] == BACKWARD]
    for i, row in enumerate(cost_rows):
        seconds, errors = plot.compute_error_bars([*row["wall"].values()])
        scale, height = 1e9 / row["elements"], 0.8 / len(cost_rows)
        y = np.arange(len(seconds)) - 0.4 + (i + 0.5) * height
        style = {"color": ("0.3", "0.7")[i], "label": row["framework"]}
        cost.barh(y, scale * seconds, height, xerr=scale * errors, **style)
        cost.set_yticks(range(len(seconds)), [*map(get_display_name, row["wall"])])
        cost.legend()
    cost.invert_yaxis()
    for row in digit_rows:
        style = styles[row["activation"]]
        for axes, field, scale in ((mean, "mean", 1), (dead, "dead", 100), (loss, "loss", 1)):
            low, median, high = scale * np.array(row[field])
            axes.plot(median, **style)
            axes.fill_between(range(len(low)), low, high, alpha=0.12, lw=0, **style)
    for row in depth_rows:
        for axes, field in ((depth_mean, "mean"), (variance, "variance")):
            axes.plot(range(1, len(row[field]) + 1), row[field], **styles[row["activation"]])
    cost.set(title="Cost, forward+backward", xlabel="ns per element")
    mean.set(title="Median unit's mean activation", xlabel="epoch")
    dead.set(title="Dead units, %", xlabel="epoch")
    loss.set(title="Training loss", xlabel="epoch", yscale="log")
    depth_mean.set(title="Mean by depth, untrained", xlabel="layer")
    variance.set(title="Variance by depth, untrained", xlabel="layer", yscale="log")
    plot.set_log_ticks(loss.yaxis)
    plot.set_log_ticks(variance.yaxis, (1, 2, 5))
    plot.add_legend(figure, [*mean.lines, *variance.lines], 10)
    return "8 layers of 128 units on digits (median and range over seeds), cost, and depth"
