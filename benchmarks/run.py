"""Times the public calls on generated models, beside PyMC's samplers, ADVI and, if pyjags is installed, JAGS.

    python benchmarks/run.py [sampling] [growth] [calls] [--models NAME ...] [--chart FILE]

Every figure comes from a fresh process, on the clock from the built model to the result, so imports, planning and
compiling count. Samplers take 4 chains of 1,000 draws on 2 cores, and their time is scaled up to 1,000 effective draws
if they have fewer. Tables print as Markdown. Run nothing else meanwhile.
"""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path

from measure import MODELS

PATIENCE_SECONDS = 60
WANTED_ESS, MOST_RHAT = 1000, 1.05
# Compiling with empty caches adds little to a run that takes longer than this.
LONG_SECONDS = 20
GROWTH = [
    ("experiment", {"rows": 1_000_000}, "rows"),
    ("regression", {"rows": 100_000, "predictors": 10}, "rows"),
    ("regression", {"rows": 10_000, "predictors": 20}, "predictors"),
    ("varying_intercepts", {"rows": 100_000, "groups": 1000}, "rows"),
    ("varying_intercepts", {"rows": 100_000, "groups": 1000}, "groups"),
    ("logistic", {"rows": 10_000}, "rows"),
    ("mixture", {"rows": 1000}, "rows"),
    ("change_point", {"rows": 10_000}, "rows"),
    ("hospital_survival", {"rows": 5000, "groups": 150}, "rows"),
    ("hospital_survival", {"rows": 10_000, "groups": 100}, "groups"),
    ("district_map", {"areas": 490}, "areas"),
    ("daily_volatility", {"days": 1000}, "days"),
    ("local_trend", {"days": 1000}, "days"),
]
CALLS = ["explain", "solve", "log_evidence", "collapse", "fit", "advi", "compare_methods"]
CALL_MODELS = [
    ("coin", {"rows": 50}),
    ("experiment", {"rows": 1_000_000}),
    ("varying_intercepts", {"rows": 1000}),
    ("varying_intercepts", {"rows": 1_000_000, "groups": 1000}),
]


def measure(name, call, sizes=None, *, repeat=False):
    """One call's figures; none if it does not apply, and only `gave_up` if it takes too long."""
    command = [sys.executable, Path(__file__).with_name("measure.py"), json.dumps([name, sizes or {}, call, repeat])]
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        return {"gave_up": True}
    if child.returncode:
        raise RuntimeError(f"{call} failed on {name}:\n{child.stderr}")
    return json.loads(child.stdout.splitlines()[-1])


def warm(name, call):
    """The figures of a run whose compilation caches are filled."""
    first = measure(name, call)
    # JAGS has no cache to fill.
    return measure(name, call) if first.get("seconds", LONG_SECONDS) < LONG_SECONDS and call != "jags" else first


def seconds(found, key="seconds"):
    return f"over {PATIENCE_SECONDS}" if found.get("gave_up") else f"{found[key]:.2g}" if found.get(key) else "-"


def to_wanted(found, key="seconds"):
    """The seconds to enough effective draws. A run that was given up took at least as long as we waited."""
    if "ess" not in found:
        return PATIENCE_SECONDS if found.get("gave_up") else math.inf
    return found[key] * max(WANTED_ESS / found["ess"], 1)


def star(found):
    """The mark of chains that did not converge."""
    return "*" * (found["rhat"] > MOST_RHAT)


def marked(found):
    return figure(to_wanted(found)) + star(found) if "ess" in found else seconds(found)


def figure(value):
    return f"{float(f'{value:.2g}'):,g}"


def print_row(*cells, heading=False):
    print(
        "\n" * heading + f"| {' | '.join(map(str, cells))} |" + ("\n" + "|---" * len(cells) + "|") * heading, flush=True
    )


def sampling(names):
    """Seconds to enough effective draws beside each peer. Returns ours and those of the faster of PyMC's samplers."""
    peers, ratios = ("nutpie", "PyMC's steps", "JAGS"), ("Ratio", "Without compiling")
    print_row("Model", "Route", "Peak MB", "ESS", "pmc.sample", *peers, *ratios, heading=True)
    found = {}
    for name in names:
        ours, nutpie = warm(name, "sample"), warm(name, "nutpie")
        # Where nutpie needs a minute, PyMC's own NUTS takes the same steps more slowly.
        steps = {} if nutpie.get("gave_up") else warm(name, "pymc")
        best = min(nutpie, steps, key=to_wanted)
        found[name] = ours, best
        if "ess" in best:
            bare = min(to_wanted(peer, "sampling") for peer in (nutpie, steps) if "ess" in peer)
            gains = [figure(time / to_wanted(ours)) + star(best) for time in (to_wanted(best), bare)]
        else:
            gains = [f"over {figure(to_wanted(best) / to_wanted(ours))}", "-"]
        times = map(marked, (ours, nutpie, steps, warm(name, "jags")))
        print_row(name, ours["route"], f"{ours['megabytes']:.0f}", f"{ours['ess']:,.0f}", *times, *gains)
    return found


def growth():
    """`sample` before and after one size grows tenfold."""
    print_row("Model", "From", "Ten times the", "Before (s)", "After (s)", "Before (MB)", "After (MB)", heading=True)
    for name, sizes, grown in GROWTH:
        both = [measure(name, "sample", given) for given in (sizes, sizes | {grown: 10 * sizes[grown]})]
        print_row(name, described(sizes), grown, *map(seconds, both), *(f"{x.get('megabytes', 0):.0f}" for x in both))


def calls():
    """The other public calls in seconds, warm and repeated; `advi` is PyMC's own `pm.fit`."""
    print_row("Model", *CALLS, heading=True)
    for name, sizes in CALL_MODELS:
        # These two run PyMC on every row, which takes many minutes on the large models.
        slow = {"advi", "compare_methods"} if sizes["rows"] > 10_000 else set()
        found = [{} if call in slow else measure(name, call, sizes, repeat=True) for call in CALLS]
        cells = [f"{seconds(x)} / {seconds(x, 'repeated')}" if "seconds" in x else seconds(x) for x in found]
        print_row(f"{name}, {described(sizes)}", *cells)


def described(sizes):
    return ", ".join(f"{count:,} {what}" for what, count in sizes.items())


def chart(found, path):
    import matplotlib.pyplot as plt

    names = sorted(found, key=lambda name: to_wanted(found[name][1]))
    ours, peers = ([found[name][side] for name in names] for side in (0, 1))
    labels = [name.replace("_", " ") for name in names]
    drawing, axes = plt.subplots(figsize=(7.5, 0.24 * len(names) + 1.3), layout="constrained")
    axes.hlines(labels, [*map(to_wanted, ours)], [*map(to_wanted, peers)], color="0.85", zorder=0)
    axes.scatter([*map(to_wanted, ours)], labels, label="pmc.sample")
    kinds = ["stopped" if "ess" not in x else "not converged" if star(x) else "converged" for x in peers]
    for kind, marker in {"converged": "o", "not converged": "x", "stopped": ">"}.items():
        if places := [place for place, own in enumerate(kinds) if own == kind]:
            times = [to_wanted(peers[place]) for place in places]
            axes.scatter(times, places, marker=marker, color="C1", label=f"PyMC's best, {kind}")
    axes.set(xscale="log", xlabel=f"Seconds to {WANTED_ESS:,} effective draws", ymargin=0.02)
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.spines[["top", "right"]].set_visible(False)
    drawing.legend(loc="outside upper center", ncols=2, frameon=False)
    drawing.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", choices=["sampling", "growth", "calls"], help="all by default")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="NAME")
    parser.add_argument("--chart", type=Path, help="where to save the sampling table as a picture")
    arguments = parser.parse_args()
    tables = arguments.tables or ["sampling", "growth", "calls"]
    if "sampling" in tables:
        found = sampling(arguments.models)
        if arguments.chart:
            chart(found, arguments.chart)
    if "growth" in tables:
        growth()
    if "calls" in tables:
        calls()


if __name__ == "__main__":
    main()
