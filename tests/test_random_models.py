"""Random models are declined or agree with quadrature, on the structural rules alone.

Run as a script for many more: `python tests/test_random_models.py --models 10000`.
"""

import argparse
import gc
import json
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import pytensor
from agreement import Case, structural_rules_alone
from hypothesis import HealthCheck, Phase, given, seed, settings
from random_models import build, model_sources

import pymc_conjugate as pmc


def built(source):
    """The model, or None if PyMC itself rejects it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return build(source)
        except (ValueError, TypeError, IndexError, NotImplementedError):
            return None


def is_pymcs_refusal(error):
    """Whether PyMC itself cannot evaluate the model's density."""
    is_ours = any(frame.filename.startswith(pmc.__path__[0]) for frame in traceback.extract_tb(error.__traceback__))
    return "Runtime broadcasting not allowed" in str(error) or ("boolean index" in str(error) and not is_ours)


def distinct_sources(first_seed):
    """Endless different sources."""
    seen = set()
    for number in range(first_seed << 20, sys.maxsize):
        batch = []

        @seed(number)
        @settings(max_examples=100, database=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(model_sources())
        def collect(source):
            batch.append(source)  # noqa: B023

        collect()
        for source in batch:
            if source not in seen:
                seen.add(source)
                yield source


def survey(sources, count, *, sample=False, log=None):
    """How often each outcome occurs among `count` models, and each failure's source with its traceback."""
    outcomes, failures = Counter(), {}
    # Recording where each node was made would take a quarter of the time.
    with structural_rules_alone(), pytensor.config.change_flags(traceback__limit=0):
        for source in sources:
            if (model := built(source)) is None:
                outcomes["rejected by PyMC, not counted"] += 1
                continue
            try:
                outcomes.update(Case(model).check(sample=sample))
            except Exception as error:
                if is_pymcs_refusal(error):
                    outcomes["rejected by PyMC, not counted"] += 1
                    continue
                failures[source] = traceback.format_exc(limit=-6)
                outcomes["FAILED"] += 1
            outcomes["models"] += 1
            if log and (source in failures or not outcomes["models"] % 100):
                log(outcomes, failures)
            if outcomes["models"] == count:
                break
    return outcomes, failures


def test_random_models_are_declined_or_agree_with_quadrature():
    outcomes, failures = survey(distinct_sources(0), 150)
    assert not failures, "\n".join(f"{source}\n{error}" for source, error in failures.items())
    assert min(outcomes[label] for label in ("closed form", "collapsed density", "declined")) >= 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sample", action="store_true", help="also run every MCMC route that applies")
    parser.add_argument("--failures", type=Path, default=Path("failures.json"), help="where to write failing models")
    parser.add_argument("--rerun", type=Path, help="check only the models in an earlier file of failures")
    arguments = parser.parse_args()
    gc.freeze()
    gc.set_threshold(200_000)

    def log(outcomes, failures):
        print(f"\r{outcomes['models']} models, {len(failures)} failed, {time.process_time():.0f} s of CPU", end="")
        sys.stdout.flush()
        if failures:
            arguments.failures.write_text(json.dumps(failures, indent=1))

    sources = json.loads(arguments.rerun.read_text()) if arguments.rerun else distinct_sources(arguments.seed)
    outcomes, failures = survey(sources, arguments.models, sample=arguments.sample, log=log)
    log(outcomes, failures)
    print("", *(f"{count:7} {label}" for label, count in outcomes.most_common()), sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
