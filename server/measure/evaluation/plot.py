"""A picture of an evaluation: what each mode and fold does to the answers, beside what it saves."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from hotzone.server.measure.evaluation.summary import Summary

_PLAIN, _HURTS = "#0072b2", "#d55e00"


def plot(summary: Summary, model: str, file: Path) -> None:
    rows = {f"mode {name}": row for name, row in summary.modes.items()} | summary.folds
    figure = Figure(figsize=(9, 1.4 + 0.3 * len(rows)), layout="constrained")
    answers, savings = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    for place, row in enumerate(rows.values()):
        colour = _HURTS if row.hurts else _PLAIN
        answers.plot(row.interval, (place, place), color=colour, linewidth=2)
        answers.plot(row.difference, place, "o", color=colour)
        savings.barh(place, row.saved, height=0.6, color=colour)
    answers.set_yticks(range(len(rows)), [f"{name} ({row.items})" for name, row in rows.items()])
    answers.invert_yaxis()
    answers.set_xlabel("Right answers against off, in points, with 95% interval (items in brackets)")
    savings.set_xlabel("Prompt tokens saved")
    savings.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for axes in (answers, savings):
        axes.axvline(0, color="#777777", linewidth=1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(model, parse_math=False)
    figure.savefig(file, dpi=110)
