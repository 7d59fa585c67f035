"""Writes the benchmark's results as Markdown tables, a chart and a CSV file."""

import csv
import importlib.metadata
import os
import platform
import subprocess
import sys
from statistics import geometric_mean

import matplotlib.pyplot as plt
import torch

from jobs import LEAFWISE

# The groups of single calls that `make bench` runs.
FIXED_GROUPS = (
    "structure",
    "unflatten",
    *("NumPy", "torch", "JAX", "MLX"),
    *("large, NumPy", "large, torch", "large, JAX", "large, MLX"),
    "JAX, first call",
    "Packed, 8 leaves",
    "Packed, 64 leaves",
)
JOBS_HEADER = (
    "| Job | leafwise | Against the fastest library | Against the best loop by hand "
    "| Other baselines | Slowest call: leafwise; fastest baseline |\n|---|--:|---|---|---|--:|"
)
PACKAGES = "numpy torch jax mlx optree tensordict DI-treetensor torchrl cpprb transformers".split()


def format_duration(seconds):
    for unit, scale in (("s", 1), ("ms", 1e3), ("µs", 1e6)):
        if seconds * scale >= 0.9995:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


def format_ratio(ratio):
    return "" if ratio is None else f"{ratio:.{0 if ratio >= 9.95 else 1 if ratio >= 2 else 2}f}x"


def format_cell_row(result):
    return (
        f"| {result.group:18} | {result.name:44} | {result.interface:6} "
        f"| {format_duration(result.seconds):>8} | {result.baseline:15} "
        f"| {format_duration(result.baseline_seconds):>8} "
        f"| {result.ratio:6.2f}x |"
    )


def format_job_row(result):
    job, seconds = result.job, result.seconds
    baselines = [
        result.get_fastest_baseline(handwritten=handwritten) for handwritten in (False, True)
    ]
    others = sorted(seconds.keys() - {LEAFWISE, *baselines}, key=seconds.get)
    fastest = min(filter(None, baselines), key=seconds.get)
    cells = [
        job.name,
        f"{format_duration(seconds[LEAFWISE])} per {job.unit}",
        *[
            f"**{format_ratio(seconds[baseline] / seconds[LEAFWISE])}** {baseline}"
            if baseline
            else ""
            for baseline in baselines
        ],
        ", ".join(f"{name} {format_ratio(seconds[name] / seconds[LEAFWISE])}" for name in others),
        "; ".join(format_duration(result.slowest_call_seconds[x]) for x in (LEAFWISE, fastest)),
    ]
    return f"| {' | '.join(cells)} |"


def get_ratios(results, *, handwritten):
    return [ratio for result in results if (ratio := result.get_ratio(handwritten=handwritten))]


def format_means_row(results):
    columns = [get_ratios(results, handwritten=handwritten) for handwritten in (False, True)]
    cells = [
        f"**{geometric_mean(ratios):.2f}x** over {len(ratios)} jobs" if ratios else ""
        for ratios in columns
    ]
    return f"| **Geometric mean** | | {' | '.join(cells)} | | |"


def format_jobs_table(results):
    return "\n".join([JOBS_HEADER, *map(format_job_row, results), format_means_row(results)])


def format_groups_table(results):
    groups = {group: [] for group in FIXED_GROUPS}
    for result in results:
        groups.setdefault(result.group, []).append(result)
    lines = ["| Group | Cells | Geometric mean | Lowest ratio |", "|---|--:|--:|---|"]
    for group, members in groups.items():
        if members:
            mean = geometric_mean(result.ratio for result in members)
            lowest = min(members, key=lambda result: result.ratio)
            cells = [
                group,
                str(len(members)),
                format_ratio(mean),
                f"{format_ratio(lowest.ratio)}, {lowest.name}",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def measure_import_time():
    """Return the duration of `import leafwise` in seconds, excluding the import of NumPy.

    The result is the minimum of 9 runs.
    """
    code = "import numpy, timeit; print(timeit.timeit('import leafwise', number=1))"
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9))


def write_figures(job_results, results, path):
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES)
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, {gpu}"
    page = (
        "# Benchmark figures\n\n"
        "`make bench` writes this page. A ratio is a baseline's time divided by leafwise's. "
        "[Speed](speed.md) gives the method.\n\n"
        f"{machine}. Python {platform.python_version()}, {versions}.\n\n"
        f"## Whole jobs\n\n![The ratios of each job](figures.svg)\n\n"
        f"{format_jobs_table(job_results)}\n\n"
        f"## Single calls\n\n{format_groups_table(results)}\n\n"
        f"`import leafwise` adds {format_duration(measure_import_time())} to NumPy's import "
        "(the best of 9 processes).\n"
    )
    path.write_text(page)
    return page


def write_csv(job_results, results, path):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["group", "name", "container", "seconds", "peer", "peer_seconds"])
        for result in job_results:
            for baseline in result.seconds.keys() - {LEAFWISE}:
                writer.writerow(
                    [
                        "jobs",
                        result.job.name,
                        "",
                        result.seconds[LEAFWISE],
                        baseline,
                        result.seconds[baseline],
                    ]
                )
        writer.writerows(
            [
                result.group,
                result.name,
                result.interface,
                result.seconds,
                result.baseline,
                result.baseline_seconds,
            ]
            for result in results
        )


def write_chart(results, path):
    plt.rcParams.update({"svg.hashsalt": "leafwise", "svg.fonttype": "none"})
    figure, axes = plt.subplots(figsize=(8, 1 + 0.42 * len(results)), layout="constrained")
    series = ((False, "the fastest library", "#3f7d4e"), (True, "the best loop by hand", "#8a8f98"))
    for handwritten, label, color in series:
        ratios = [result.get_ratio(handwritten=handwritten) for result in results]
        positions = [index + 0.4 * handwritten - 0.2 for index, ratio in enumerate(ratios) if ratio]
        ratios = [ratio for ratio in ratios if ratio]
        label = f"Against {label} (geometric mean {geometric_mean(ratios):.1f}x)"
        axes.barh(positions, [ratio - 1 for ratio in ratios], 0.36, 1, color=color, label=label)
        for position, ratio in zip(positions, ratios, strict=True):
            axes.text(max(ratio, 1) * 1.04, position, format_ratio(ratio), va="center", size=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 3, 5, 10, 20, 50], ["1x", "2x", "3x", "5x", "10x", "20x", "50x"])
    axes.set_yticks(range(len(results)), [result.job.name for result in results])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.set_xlabel("The baseline's time divided by leafwise's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=9)
    figure.savefig(path, metadata={"Date": None})
