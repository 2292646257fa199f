"""Benchmark results as a table, as JSON and as a chart."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from interfuse.bench.results import CEILING, EAGER, OURS, Measurement, Result


def _ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def _cells(result: Result, found: Measurement) -> dict[str, str]:
    seconds = found.seconds
    figures = {
        "time": (seconds, "{:.1f} ms", 1e3) if seconds and seconds > 5e-3 else (seconds, "{:.1f} us", 1e6),
        "GB/s": (_ratio(result.bytes_moved, seconds), "{:.0f}", 1e-9),
        "TFLOP/s": (_ratio(result.flops, seconds), "{:.0f}", 1e-12),
        "of ceiling": (_ratio(result.seconds(CEILING), seconds), "{:.0%}", 1),
        "our speed-up": (
            _ratio(seconds, result.seconds(OURS)),
            "{:.3f}x" if result.bytes_moved is None else "{:.2f}x",
            1,
        ),
        "between matmuls": (found.glue_seconds, "{:.1f} ms", 1e3),
        "max error": (found.max_error, "{:.1e}", 1),
        "mean error": (found.mean_error, "{:.1e}", 1),
        "error vs stock": (found.relative_error, "{:.1e}", 1),
        "peak memory": (found.peak_bytes, "{:.2f} GB", 1e-9),
    }
    return {title: "" if value is None else form.format(value * unit) for title, (value, form, unit) in figures.items()}


def table(results: Sequence[Result]) -> Table:
    """Only the columns that some row fills."""
    cells = [{name: _cells(result, found) for name, found in result.contenders.items()} for result in results]
    rows = [row for group in cells for row in group.values()]
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    view = Table("case", "contender", box=box.SIMPLE_HEAD, pad_edge=False)
    for title in titles:
        view.add_column(title, justify="right", no_wrap=True)
    for result, group in zip(results, cells, strict=True):
        for number, (name, row) in enumerate(group.items()):
            label = name + (" (failed)" if result.contenders[name].failure else "")
            style = "bold" if name == OURS else None
            view.add_row(Text("" if number else result.name), label, *(row[title] for title in titles), style=style)
        view.add_section()
    return view


def write_json(path: Path, results: Sequence[Result], machine: Mapping[str, str]) -> None:
    path.write_text(json.dumps({"machine": machine, "results": [asdict(result) for result in results]}, indent=1))


def write_chart(path: Path, results: Sequence[Result], title: str) -> None:
    """A dot for each contender: its speed as a multiple of eager's, or of the copy ceiling's where there is one."""
    from matplotlib.figure import Figure

    groups = {
        "share of the copy ceiling": ([r for r in results if r.seconds(CEILING)], CEILING),
        "speed relative to eager": ([r for r in results if not r.seconds(CEILING) and r.seconds(EAGER)], EAGER),
    }
    groups = {label: group for label, group in groups.items() if group[0]} or {
        "speed relative to ours": (list(results), OURS)
    }
    heights = [len(members) + 3 for members, _ in groups.values()]
    figure = Figure(figsize=(11, 1 + 0.24 * sum(heights)), layout="constrained")
    figure.suptitle(title)
    names = list(dict.fromkeys([OURS, *(name for result in results for name in result.contenders if name != CEILING)]))
    panels = figure.subplots(len(groups), height_ratios=heights, squeeze=False)[:, 0]
    for axes, (label, (members, base)) in zip(panels, groups.items(), strict=True):
        for number, name in enumerate(names):
            speeds = [_ratio(result.seconds(base), result.seconds(name)) or float("nan") for result in members]
            axes.plot(
                speeds, range(len(members)), "Dosv^<>p"[number % 8], color=f"C{number}", label=name, zorder=9 - number
            )
        axes.axvline(1, color="grey", linewidth=0.8)
        axes.set_yticks(range(len(members)), [result.name for result in members], fontsize=8)
        axes.set(xlabel=label, xlim=(0, None), ylim=(len(members) - 0.5, -0.5))
        axes.grid(alpha=0.25)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(names))
    figure.savefig(path)
