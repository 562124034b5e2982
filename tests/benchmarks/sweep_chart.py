"""Draws the chart of docs/performance.md, with a panel for each run of the sweep.

damacy bench --sweep --json > gpu.json
damacy bench --sweep --json --device cpu > cpu.json
PYTHONPATH=tests python -m benchmarks.sweep_chart docs/sweep.svg gpu.json cpu.json
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.lines import Line2D

from damacy.cli.bench.cells import Cell, matching_cells

COLOURS = {"noise": "#0072b2", "floats": "#e69f00", "labels": "#009e73"}
MARKERS = {"patches": "o", "slabs": "s"}


def draw(runs, path):
    ratios = [
        {Cell(*each["cell"].split("/")): each["ratio"] for each in run["cells"]} for run in runs
    ]
    timed = [cell for cell in matching_cells([]) if any(cell in each for each in ratios)]
    rows = list(dict.fromkeys(cell[:2] for cell in timed))
    every = [ratio for each in ratios for ratio in each.values()]
    size = 2 + 3.5 * len(runs), 1.5 + 0.25 * len(rows)
    figure, (panels,) = plt.subplots(
        1, len(runs), figsize=size, sharex=True, sharey=True, squeeze=False, layout="constrained"
    )
    for panel, run, by_cell in zip(panels, runs, ratios, strict=True):
        for cell, ratio in by_cell.items():
            style = {"color": COLOURS[cell.content], "marker": MARKERS[cell.crop]}
            panel.plot(ratio, rows.index(cell[:2]), **style, alpha=0.85)
        panel.axvline(1, color="black", linewidth=1)
        panel.set_xscale("log")
        panel.set_xlim(min(0.7, 0.8 * min(every)), 1.3 * max(every))
        ticks = [tick for tick in (1, 2, 3, 5, 10, 30, 100, 300) if tick <= panel.get_xlim()[1]]
        panel.set_xticks(ticks, map(str, ticks))
        panel.minorticks_off()
        panel.grid(color="0.9")
        panel.set(title=f"On {run['device_name']}", xlabel="times tensorstore's samples/s")
    panels[0].set_yticks(range(len(rows)), map(", ".join, rows))
    panels[0].invert_yaxis()
    keys = [Line2D([], [], color=colour, lw=6, label=name) for name, colour in COLOURS.items()]
    keys += [Line2D([], [], color="0.4", marker=m, lw=0, label=name) for name, m in MARKERS.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


if __name__ == "__main__":
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "sweep", "font.size": 9}
    draw([json.loads(Path(name).read_text()) for name in sys.argv[2:]], sys.argv[1])
