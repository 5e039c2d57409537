"""Plots a routed model's step time against its number of experts: `python -m benchmarks.experts`."""

import argparse

from matplotlib import pyplot as plt

from benchmarks import routed
from benchmarks.timing import seconds_of

COUNTS = (2, 4, 8, 16, 32, 64)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experts", description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--plot", default="experts.png")
    args = parser.parse_args()
    times = []
    for count in COUNTS:
        switch, stack = (routed.experts(count, args.batch, stacked=stacked) for stacked in (False, True))
        contenders = {
            "functional_optim, switch": switch["fo.adamw"](),
            "functional_optim, stack": stack["fo.adamw"](),
            "PyTorch, fused AdamW": switch["torch fused"](),
            "optax, switch": switch["optax"](),
        }
        times.append({name: 1e3 * seconds for name, seconds in seconds_of(contenders, args.rounds).items()})
        print(f"{count} experts, ms:", {name: round(ms, 1) for name, ms in times[-1].items()}, flush=True)
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for name in times[0]:
        axes.loglog(COUNTS, [row[name] for row in times], "o-", label=name)
    axes.set(xlabel="experts in each of 4 layers, of which a step uses one", ylabel="whole training step, ms")
    axes.set_xticks(COUNTS, map(str, COUNTS))
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:.0f}")
    axes.yaxis.set_minor_formatter("{x:.0f}")
    axes.legend()
    figure.savefig(args.plot, dpi=110)


if __name__ == "__main__":
    main()
