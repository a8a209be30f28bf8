"""The studies in `examples/`."""

import ast
import subprocess
import sys

import pytest

import sieve_jax
from support import ROOT, launch

STUDY = ROOT / "examples/necessity.py"


def test_the_study_uses_only_the_front_door():
    nodes = list(ast.walk(ast.parse(STUDY.read_bytes())))
    imports = [ast.unparse(n) for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]
    assert [line for line in imports if "sieve" in line] == ["import sieve_jax"]
    dotted = [n for n in nodes if isinstance(n, ast.Attribute)]
    assert {n.attr for n in dotted if ast.unparse(n.value) == "sieve_jax"} <= {*sieve_jax.__all__}


@pytest.mark.slow
def test_the_study_runs_on_the_demo(tmp_path):
    launch("grpo", "--config=demo", f"--workdir={tmp_path}/demo")
    command = [sys.executable, "examples/necessity.py", tmp_path / "demo", tmp_path / "study"]
    table = subprocess.check_output(command, cwd=ROOT, text=True)
    for name in ("necessity", "dapo", "both", r"examples/necessity.py:longest\_texts"):
        assert f"& {name} minus full &" in table
    assert r"\toprule" in table and "McNemar" in table
    logged = sieve_jax.load_run(tmp_path / "study/ablate/seed-42/both").rollouts()
    assert logged["reward_examples/necessity.py:necessity"].max() > 0.1
    groups = logged.groupby(["step", "group"])
    assert (
        groups.kept.first() == groups.apply(lambda g: (g.correct & (g.reads > 0)).nunique() == 2)
    ).all()
