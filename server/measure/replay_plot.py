"""A picture of a replay: what each mode sent to the model, computed, and took."""

from itertools import accumulate
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hotzone.server.measure.replay import Row

_PANELS = (
    ("Prompt, in tokens", "prompt_tokens", False),
    ("Tokens computed so far", "computed_tokens", True),
    ("Prefill seconds so far", "prefill_seconds", True),
)
_STYLES = {"off": ("#777777", "-"), "cache": ("#0072b2", "-"), "token": ("#d55e00", ":"), "auto": ("#009e73", "--")}


def plot(sessions: list[Row], file: Path) -> None:
    """Several sessions follow one another along the axis."""
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for axes, (title, key, running) in zip(figure.subplots(1, len(_PANELS)), _PANELS, strict=True):
        for mode in sessions[0]["modes"]:
            values = [turn[key] for session in sessions for turn in session["modes"][mode]["turns"]]
            colour, dashes = _STYLES[mode]
            heights = list(accumulate(values)) if running else values
            axes.plot(range(1, len(values) + 1), heights, dashes, color=colour, linewidth=2, label=mode)
        axes.set(title=title, xlabel="Turn", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
    figure.axes[0].legend(frameon=False)
    figure.savefig(file, dpi=110)
