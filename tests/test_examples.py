import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_example_runs_and_saves_the_figures_it_names(script, tmp_path):
    env = os.environ | {"MPLBACKEND": "Agg"}
    run = subprocess.run([sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)

    assert run.returncode == 0, run.stderr
    assert run.stdout.strip()
    assert "DerivationWarning" not in run.stderr
    for word in run.stdout.split():
        if word.startswith("figures/"):
            assert list(tmp_path.glob(word.rstrip(".,"))), f"{word} was not saved"
