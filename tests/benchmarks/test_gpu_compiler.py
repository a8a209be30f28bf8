"""The paper's step, compiled for real cards and counted. `make gpu-compiler` gets the compiler."""

import json
import subprocess
import sys

import pytest

from support import ROOT

LIMITS = {
    "decode": {"host_syncs": 1, "moved_bytes": 0.5e9},
    "prefill": {"host_syncs": 1, "moved_bytes": 16e9},
    # A copy of the weights would be 14 GB, and trading again to recompute 19.
    "update": {"moved_bytes": 7e9, "traded_bytes": 13e9},
    "host": {"resized_in_rollout": 0},
    "counts": {
        "passes_per_token": 0.6,
        "keys_fetched": 1.3,
        "update_padding": 0.9,
        "slowest_rollout": 1.2,
        "upload_gb": 3,
        "programs": 40,
    },
}
PADDED = {"counts": LIMITS["counts"] | {"update_padding": 1.3, "programs": 50}}


@pytest.mark.slow
@pytest.mark.parametrize("card", ["h100", "a100"])
def test_the_audit_s_limits_hold(card, tmp_path):
    flags = f"--card={card}", "--json", f"--dump={tmp_path}"
    found = json.loads(
        subprocess.check_output([sys.executable, ROOT / "benchmarks/gpu.py", *flags])
    )
    # An A100 pads its rows, and has a program for each length.
    for section, limits in (LIMITS | (PADDED if card == "a100" else {})).items():
        for name, most in limits.items():
            assert found[section][name] <= most, (section, name)
    assert found["counts"]["tokens"] > 1.6e6 and found["counts"]["keys_fetched"] >= 1
    for program in ("decode", "prefill", "update"):
        assert "__cudnn$fmha" in (tmp_path / f"{program}.txt").read_text()
