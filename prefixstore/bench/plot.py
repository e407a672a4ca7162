"""Throughput against prompt length."""

from pathlib import Path

from matplotlib.figure import Figure

from prefixstore.bench.results import BenchReport

# arm: (legend, colour, line)
_STYLES = {
    "learned": ("prefixstore, learned", "#56B4E9", "--"),
    "suffix": ("no system prompt (the limit)", "#777777", ":"),
    "prefixstore": ("prefixstore", "#0072b2", "-"),
    "padded": ("prompt padded to a block", "#009e73", "--"),
    "primed": ("--prefix-match-unit 16, primed", "#e69f00", "--"),
    "stock": ("stock vLLM", "#d55e00", "-"),
}


def plot(report: BenchReport, path: Path) -> None:
    cases = [case for case in report.cases if case.sweep]
    figure = Figure(figsize=(8, 4.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for arm, (legend, colour, line) in _STYLES.items():
        points = [
            (c.prefix_tokens + c.suffix_tokens, a) for c in cases for a in c.arms if a.arm == arm
        ]
        if points:
            lengths, results = zip(*points, strict=True)
            medians = [each.requests_per_second for each in results]
            low, high = ([pick(each.repeats) for each in results] for pick in (min, max))
            axes.plot(lengths, medians, line, color=colour, marker=".", label=legend)
            axes.fill_between(lengths, low, high, color=colour, alpha=0.12, linewidth=0)
    engine = f"vLLM {report.vllm}, {report.device}, block size {report.block_size}"
    title = f"{Path(report.model).name}, {engine}"
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.set_xlabel(f"prompt tokens, of which the last {cases[0].suffix_tokens:.0f} vary")
    axes.set_ylabel("requests per second")
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    figure.savefig(path)
