"""The README's chart: a panel of speed-ups for each piece of work."""

from matplotlib.figure import Figure


def draw(panels, shapes, machine, path):
    figure = Figure(figsize=(1.3 + 2.0 * len(panels), 2.9), layout="constrained")
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)
    for axes, (title, ratios) in zip(grid[0], panels.items(), strict=True):
        bars = axes.barh(list(map(str, shapes)), ratios, height=0.65, color="#2563eb")
        axes.bar_label(bars, [f"{ratio:.{0 if ratio >= 10 else 1}f}×" for ratio in ratios], padding=2, fontsize=9)
        axes.axvline(1, color="#111827", linewidth=0.8, linestyle=":")
        axes.set_title(title, fontsize=9.5, loc="left")
        axes.set(xticks=[], xlim=(0, 1.28 * max(ratios)))
        axes.tick_params(left=False, labelsize=8.5)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    grid[0, 0].invert_yaxis()
    grid[0, 0].set_ylabel("steps, batch, inputs, units", fontsize=8.5)
    figure.supxlabel(f"Speed-ups; the dotted line is a tie. {machine}.", fontsize=8.5, color="#4b5563")
    figure.savefig(path, dpi=130)
