"""On hard models, tails, modes and evidence agree with quadrature within the errors that a run claims.

Run as a script for many more: `python tests/test_hard_models.py --models 1000`, or `--seed N` for all about one.
"""

import argparse
import itertools
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress

import numpy as np
import pytest
from hard_grids import EdgeError
from hard_judge import (
    EVIDENCE_TOLERANCE,
    FAILING_Z,
    MASS_TOLERANCE,
    Region,
    check,
    judge,
    quadrature_errors,
)
from hard_models import ALL_KINDS, FIRST_NONLINEAR_SEED, FIRST_ROW_SEED, KINDS, NONLINEAR_KINDS, hard_model, kind_of
from scipy import signal, stats

from pymc_conjugate.engines import planner

# Below this, a run passes by claiming little.
LOW_ESS = 100
# One of each kind, then some with hidden modes: signs, far effects, a period, and all scales collapsing at once.
SHORT_RUN = [*range(len(KINDS)), 35, 32, 227, 179, 593, 1295]
SHORT_RUN += range(FIRST_NONLINEAR_SEED, FIRST_NONLINEAR_SEED + len(NONLINEAR_KINDS))
SHORT_RUN += [FIRST_ROW_SEED + 9, FIRST_ROW_SEED + 52, FIRST_ROW_SEED + 44]
# Among many coordinates, a hole on one axis hides mass that an evidence's error would not cover.
SHORT_RUN += [120210, 130594]
# A centred funnel with no block, and one subject's two modes among too many unknowns for any route.
SHORT_RUN += [200018, 400019]
# Modes far out in a prior: one with a much smaller noise, and one that lies 150 scales from its effect's centre.
SHORT_RUN += [210559, 410044]
# An effect's second mode, far beyond the neck of its funnel.
SHORT_RUN += [230978]
# The mode at which many scales leave their prior's peak together, as the noise shrinks.
SHORT_RUN += [270123]


@pytest.mark.parametrize("seed", range(len(KINDS)), ids=kind_of)
def test_the_truth_stays_on_a_finer_and_wider_grid(seed):
    mass, evidence = quadrature_errors(hard_model(seed))
    assert mass < MASS_TOLERANCE
    assert evidence < EVIDENCE_TOLERANCE


def test_the_truth_raises_if_mass_touches_an_edge():
    with pytest.raises(EdgeError):
        hard_model(3).truth(widen=0.1)


def test_scores_of_a_right_but_slow_sampler_are_standard_normal():
    noise = np.random.default_rng(0).normal(size=(300, 2, 1100))
    runs = signal.lfilter([0.6], [1, -0.8], noise)[..., 100:]
    for mass in (0.01, 0.1):
        region = Region(("x",), "tail", stats.norm.isf(mass), np.inf, mass)
        assert np.std([check(region, draws).z for draws in runs]) == pytest.approx(1, abs=0.2)


def test_a_region_that_is_never_visited_fails():
    draws = np.random.default_rng(0).normal(size=(2, 1000))
    assert check(Region(("x",), "mode", 10, np.inf, 0.01), draws).z < -FAILING_Z


@pytest.mark.parametrize("seed", SHORT_RUN, ids=lambda seed: f"{kind_of(seed)}-{seed}")
def test_hard_models_agree_with_quadrature(seed):
    verdict = judge(seed)
    assert not verdict.faults, str(verdict)


def test_a_scale_above_many_effects_with_two_modes_keeps_its_upper_tail():
    scores = [check.z for seed in (240194, 241058) for check in judge(seed).checks if "above" in check.region.label]
    assert len(scores) == 4
    # Three standard errors of the mean, if each model's two checks were one.
    assert abs(np.mean(scores)) < 3 / np.sqrt(2)


@pytest.mark.parametrize("seed", [2, 54])
def test_a_funnel_among_the_sampled_unknowns_is_right_or_reported(seed, monkeypatch):
    monkeypatch.setattr(planner, "_PLANNERS", {"collapsed": planner._PLANNERS["collapsed"]})
    verdict = judge(seed)
    assert verdict.route == "collapsed"
    assert verdict.warnings or not verdict.has_wrong_draws, str(verdict)
    assert not verdict.has_wrong_evidence, str(verdict)


def _scores(verdicts):
    """The absolute scores of the checks on draws, and of the evidences."""
    draws = [check.z for verdict in verdicts for check in verdict.checks]
    return np.abs(draws), np.abs([verdict.evidence_z for verdict in verdicts if verdict.evidence_z is not None])


def _percent(flags):
    return f"{flags.mean():.1%}" if len(flags) else "-"


def _summary(verdicts):
    draws, evidences = _scores(verdicts)
    seconds = [verdict.seconds.get("sample", 0) for verdict in verdicts]
    routes = Counter(verdict.route for verdict in verdicts)
    return {
        "models": len(verdicts),
        "checks": len(draws),
        ">2 sd": _percent(draws > 2),
        ">3 sd": _percent(draws > 3),
        "silent": sum(verdict.has_wrong_draws and not verdict.warnings for verdict in verdicts),
        "warned": sum(verdict.has_wrong_draws and bool(verdict.warnings) for verdict in verdicts),
        "errors": sum(bool(verdict.errors) for verdict in verdicts),
        "low ESS": sum(any(check.ess < LOW_ESS for check in verdict.checks) for verdict in verdicts),
        "ev. cover": _percent(evidences <= 2),
        "ev. wrong": sum(verdict.has_wrong_evidence for verdict in verdicts),
        "refused": sum(verdict.is_refused for verdict in verdicts),
        "median s": f"{np.median(seconds):.1f}",
        "worst s": f"{max(seconds):.1f}",
        "routes": ", ".join(f"{count} {route}" for route, count in routes.most_common()),
    }


def table(verdicts):
    groups = {kind: [verdict for verdict in verdicts if verdict.kind == kind] for kind in ALL_KINDS} | {"all": verdicts}
    rows = {kind: _summary(group) for kind, group in groups.items() if group}
    two, three = 2 * stats.norm.sf([2, 3])
    rows["expected"] = {">2 sd": f"{two:.1%}", ">3 sd": f"{three:.1%}", "ev. cover": f"{1 - two:.1%}"}
    *columns, last = rows["all"]
    return "\n".join(
        f"{kind:20}{''.join(f'{row.get(name, ""):>{len(name) + 2}}' for name in columns)}  {row.get(last, '')}".rstrip()
        for kind, row in ({"kind": {name: name for name in rows["all"]}} | rows).items()
    )


def excesses(verdicts):
    """Errors that are too small throughout, though no single model need fail."""
    for name, scores in zip(("checks", "evidences"), _scores(verdicts), strict=True):
        for level in (2, 3):
            # Twice the nominal rate, because one model's checks are dependent and its errors are estimates.
            if stats.binom.sf((scores > level).sum() - 1, len(scores), 4 * stats.norm.sf(level)) < 1e-3:
                yield f"Too many {name} are beyond {level} standard errors: {_percent(scores > level)}."


def _verdicts(seeds, jobs, limit):
    if jobs == 1:
        yield from (judge(seed, limit) for seed in seeds)
        return
    with ProcessPoolExecutor(jobs) as pool:
        try:
            yield from (future.result() for future in as_completed([pool.submit(judge, at, limit) for at in seeds]))
        finally:
            pool.shutdown(cancel_futures=True)


def survey(seeds, arguments):
    """Print failing and slow models as they come, then the table, even after Ctrl-C. Returns True on failure."""
    verdicts = []
    with suppress(KeyboardInterrupt):
        for verdict in _verdicts(seeds, arguments.jobs, arguments.limit):
            verdicts.append(verdict)
            if arguments.seed:
                print(verdict, flush=True)
            elif verdict.faults or max(verdict.seconds.values()) > arguments.slow:
                print(verdict.headline(), "; ".join(verdict.faults) or "slow", flush=True)
    if not verdicts:
        return True
    failed, excess = sorted(verdict.seed for verdict in verdicts if verdict.faults), list(excesses(verdicts))
    print("", table(verdicts), "", *excess, sep="\n")
    print(f"Failed: --seed {' '.join(map(str, failed))}" if failed else "No model failed.")
    return bool(failed or excess) or len(verdicts) < len(seeds)


def survey_truths(seeds):
    errors = np.array([quadrature_errors(hard_model(seed)) for seed in seeds])
    for name, column in zip(("a mass", "a log evidence"), errors.T, strict=True):
        print(f"Better grids move {name} by at most {column.max():.1e}, with seed {seeds[column.argmax()]}.")
    return not (errors < [MASS_TOLERANCE, EVIDENCE_TOLERANCE]).all()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument(
        "--kinds", nargs="+", choices=ALL_KINDS, default=list(ALL_KINDS), help="skip the seeds of other kinds"
    )
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--limit", type=float, default=60, help="CPU seconds after which a call fails; 0 for no limit")
    parser.add_argument("--slow", type=float, default=10, help="CPU seconds after which a call is mentioned")
    parser.add_argument("--seed", type=int, nargs="+", help="run only these seeds, and print every check")
    parser.add_argument("--truth", action="store_true", help="sample nothing; check the quadrature on better grids")
    arguments = parser.parse_args()
    if (
        min(arguments.models, arguments.jobs) < 1
        or min(arguments.first_seed, arguments.limit, *arguments.seed or []) < 0
    ):
        parser.error("--models and --jobs must be positive, and seeds and --limit cannot be negative")
    wanted = (seed for seed in itertools.count(arguments.first_seed) if kind_of(seed) in arguments.kinds)
    seeds = arguments.seed or list(itertools.islice(wanted, arguments.models))
    return survey_truths(seeds) if arguments.truth else survey(seeds, arguments)


if __name__ == "__main__":
    sys.exit(main())
