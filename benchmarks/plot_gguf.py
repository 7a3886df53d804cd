"""Draw the README's plot from the GGUF table in docs/benchmarks.md. It needs matplotlib.

python benchmarks/plot_gguf.py
"""

from collections import defaultdict
from pathlib import Path

from matplotlib import pyplot, ticker

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"llama.cpp": "#b35806", "ptq": "#2166ac"}


def points() -> dict[str, dict[str, list[tuple[float, float, str]]]]:
    """By model and by maker: the size in MB, the KL on WikiText, and the mix."""
    section = (DOCS / "benchmarks.md").read_text("utf-8").split("### GGUF")[1].split("\n#")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")][2:]
    found: dict = defaultdict(lambda: defaultdict(list))
    model = mix = ""
    for row in rows:
        own_model, own_mix, maker, size, kl = (cell.strip() for cell in row[:5])
        model, mix = own_model or model, own_mix or mix
        found[model][maker].append((int(size.replace(",", "")) / 1e6, float(kl), mix))
    return found


def main() -> None:
    models = points()
    figure, panels = pyplot.subplots(1, len(models), figsize=(9, 3), sharey=True, layout="tight")
    for panel, (model, makers) in zip(panels, models.items(), strict=True):
        for maker, colour in COLOURS.items():
            sizes, distances, mixes = zip(*makers[maker], strict=True)
            panel.plot(sizes, distances, "o", color=colour, label=maker)
            for size, kl, mix in zip(sizes, distances, mixes, strict=True):
                offset = (5, -9 if mix == "IQ4_NL" else 1)
                panel.annotate(mix, (size, kl), offset, textcoords="offset points", fontsize=7)
        panel.set(title=model, xlabel="File size, MB", yscale="log")
        sizes = [size for each in makers.values() for size, _, _ in each]
        panel.set_xlim(0.93 * min(sizes), 1.1 * max(sizes))
        panel.ticklabel_format(axis="x", useOffset=False)
        panel.xaxis.set_major_locator(ticker.MaxNLocator(4))
        panel.grid(axis="y", alpha=0.3)
    panels[0].set_ylabel("KL from float (lower is better)")
    panels[0].yaxis.set_major_formatter("{x:g}")
    panels[len(panels) // 2].legend(loc="upper right")
    figure.savefig(DOCS / "gguf.png", dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    main()
