"""Times the public calls on generated models, beside PyMC's samplers, ADVI and, if pyjags is installed, JAGS.

    python benchmarks/run.py [sampling] [growth] [calls] [--models NAME ...] [--chart FILE]

Every figure comes from a fresh process, on the clock from the built model to the result, so imports, planning and
compiling count. "First" starts from empty compilation caches, "warm" from filled ones, and "repeated" is a second call
in one process. Samplers take 4 chains of 1,000 draws on 2 cores. Tables print as Markdown. Run nothing else meanwhile.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import MODELS

PATIENCE_SECONDS = 60
GROWTH = [
    ("experiment", {"rows": 1_000_000}, "rows"),
    ("regression", {"rows": 100_000, "predictors": 10}, "rows"),
    ("regression", {"rows": 10_000, "predictors": 20}, "predictors"),
    ("varying_intercepts", {"rows": 100_000, "groups": 1000}, "rows"),
    ("varying_intercepts", {"rows": 100_000, "groups": 1000}, "groups"),
    ("logistic", {"rows": 10_000}, "rows"),
    ("mixture", {"rows": 1000}, "rows"),
    ("change_point", {"rows": 10_000}, "rows"),
]
CALLS = ["explain", "solve", "log_evidence", "collapse", "fit", "advi", "compare_methods"]
CALL_MODELS = [
    ("coin", {"rows": 50}),
    ("experiment", {"rows": 1_000_000}),
    ("varying_intercepts", {"rows": 1000}),
    ("varying_intercepts", {"rows": 1_000_000, "groups": 1000}),
]


def measure(name, call, sizes=None, *, repeat=False, cache=None):
    """One call's figures; none if it does not apply, and only `gave_up` if it takes too long."""
    caches = {"NUMBA_CACHE_DIR": cache, "PYTENSOR_FLAGS": f"base_compiledir={cache}"} if cache else {}
    command = [sys.executable, Path(__file__).with_name("measure.py"), json.dumps([name, sizes or {}, call, repeat])]
    try:
        child = subprocess.run(
            command, env=os.environ | caches, capture_output=True, text=True, timeout=PATIENCE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return {"gave_up": True}
    if child.returncode:
        raise RuntimeError(f"{call} failed on {name}:\n{child.stderr}")
    return json.loads(child.stdout.splitlines()[-1])


def first_and_warm(name, call, *, repeat=False):
    with tempfile.TemporaryDirectory() as cache:
        first = measure(name, call, cache=cache)
        # JAGS has no cache to fill.
        warm = measure(name, call, repeat=repeat, cache=cache) if "seconds" in first and call != "jags" else first
    return warm | {"first": first.get("seconds")}


def seconds(found, key="seconds"):
    return f"over {PATIENCE_SECONDS}" if found.get("gave_up") else f"{found[key]:.2g}" if found.get(key) else "-"


def speed(found):
    return found["ess"] / found["seconds"] if "ess" in found else 0.0


def print_row(*cells, heading=False):
    print(
        "\n" * heading + f"| {' | '.join(map(str, cells))} |" + ("\n" + "|---" * len(cells) + "|") * heading, flush=True
    )


def sampling(names):
    """Effective samples per second beside each peer. Returns the ratios to the faster of PyMC's samplers."""
    timings = ("First (s)", "Warm (s)", "Repeated (s)", "Peak MB")
    print_row("Model", "Route", *timings, "ESS/s", "nutpie", "PyMC's steps", "JAGS", "Over PyMC's best", heading=True)
    ratios = {}
    for name in names:
        ours = first_and_warm(name, "sample", repeat=True)
        peers = [first_and_warm(name, peer) for peer in ("nutpie", "pymc", "jags")]
        if best := max(map(speed, peers[:2])):
            ratios[name] = speed(ours) / best
        times = [seconds(ours, key) for key in ("first", "seconds", "repeated")]
        speeds = [f"{speed(found):,.0f}" if speed(found) else seconds(found) for found in (ours, *peers)]
        ratio = f"{ratios[name]:,.{int(ratios[name] < 10)}f}" if name in ratios else "-"
        print_row(name, ours["route"], *times, f"{ours['megabytes']:.0f}", *speeds, ratio)
    return ratios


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


def chart(ratios, path):
    import matplotlib.pyplot as plt

    names = sorted(ratios, key=ratios.get)
    figure, axes = plt.subplots(figsize=(7.5, 0.27 * len(names) + 1), layout="constrained")
    bars = axes.barh([name.replace("_", " ") for name in names], [ratios[name] - 1 for name in names], left=1)
    axes.bar_label(bars, [f"{ratios[name]:,.{int(ratios[name] < 10)}f}" for name in names], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.2, 2.5 * max(ratios.values())), ymargin=0.01)
    axes.set_xlabel("Effective samples per second, as a multiple of the fastest PyMC sampler's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", choices=["sampling", "growth", "calls"], help="all by default")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="NAME")
    parser.add_argument("--chart", type=Path, help="where to save the sampling table as a picture")
    arguments = parser.parse_args()
    tables = arguments.tables or ["sampling", "growth", "calls"]
    if "sampling" in tables:
        ratios = sampling(arguments.models)
        if arguments.chart:
            chart(ratios, arguments.chart)
    if "growth" in tables:
        growth()
    if "calls" in tables:
        calls()


if __name__ == "__main__":
    main()
