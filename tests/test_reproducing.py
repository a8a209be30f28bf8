"""Follows docs/reproducing.md, command for command, on the real clips in FakeSV's layout."""

import csv
import json
import re
import shlex
import subprocess
import sys
import threading

import pytest
from scripted_endpoint import Server, completion, text_of

from sieve_jax import Run, files
from sieve_jax.workflows.export import export
from support import ROOT, SHARED, needs_shared, tiny_config

CLIPS = SHARED / "data/clips"
# The paper's 100 steps of 256 rollouts, in each of 18 runs, would take days on a CPU.
SHORTER = {"grpo.steps": 2, "grpo.examples": 2}


def lay_out_fakesv(folder):
    """Gives each claim's label."""
    rows = list(csv.DictReader((CLIPS / "manifest.csv").read_text().splitlines()))
    for name in ("videos", "data-split"):
        (folder / name).mkdir(parents=True)
    for row in rows:
        (folder / f"videos/{row['id']}.mp4").symlink_to(CLIPS / row["video"])
        with (folder / f"data-split/vid_time3_{row['split']}.txt").open("a") as ids:
            print(row["id"], file=ids)
        record = {"video_id": row["id"], "title": row["claim"]}
        with (folder / "data_complete.json").open("a") as records:
            print(json.dumps(record | {"annotation": "真假"[row["label"] == "fake"]}), file=records)
    return {row["claim"]: row["label"] for row in rows}


def player(labels):
    def reply(body):
        turns = [text_of(m) for m in body["messages"] if m["role"] == "user"]
        if "<evidence>" in turns[0]:
            return completion(next(v for claim, v in labels.items() if claim in turns[0]).title())
        if len(turns) == 1:
            return completion("<action>READ(slot_id=1, channel=CTX)</action>")
        return completion(
            "<memory_update>slot_id=1: a scene</memory_update>\n<action>STOP</action>"
        )

    return reply


def commands():
    """All but those for the other two datasets."""
    page = (ROOT / "docs/reproducing.md").read_text()
    sections = (text for text in page.split("\n## ") if not text.startswith("FakeTT"))
    return "".join(re.findall(r"```sh\n(.*?)```", "".join(sections), re.DOTALL))


@pytest.mark.slow
@needs_shared
def test_the_page_s_commands_give_the_paper_s_tables(tiny_run, tmp_path):
    models = export(Run(tiny_config(), tiny_run), tmp_path / "small")
    with Server() as server:
        server.script = player(lay_out_fakesv(tmp_path / "FakeSV"))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        overrides = SHORTER | {
            **{f"{role}.model": models[f"sft_{role}"] for role in ("agent", "verifier")},
            **{f"{role}.base_url": server.url for role in ("teacher", "judge")},
            **{f"protocol.{kind}_pixels": 256 for kind in ("frame", "thumbnail")},  # The models'.
            "prep.ocr_models": ROOT / ".cache/ocr",
            "prep.speech_model": "openai/whisper-base",
        }
        flags = shlex.join(f"--config.{name}={value}" for name, value in overrides.items())
        script = f"""set -e; shopt -s nullglob
            sieve() {{
              echo "$SECONDS s: sieve $*"
              case "$*" in *--config=*) set -- "$@" {flags};; esac
              {shlex.quote(sys.executable)} {shlex.quote(str(ROOT))}/launch/"$1".py "${{@:2}}"
            }}
            {commands().replace("Qwen/Qwen3-VL-2B-Instruct", models["sft_verifier"])}"""
        try:
            done = subprocess.run(
                ["bash", "-c", script], cwd=tmp_path, stderr=subprocess.PIPE, text=True
            )
        finally:
            server.shutdown()
    (tmp_path / "stderr.txt").write_text(done.stderr)
    assert done.returncode == 0, done.stderr[-3000:]
    assert not re.search(r"Traceback|\w+Warning", done.stderr)

    assert files.read_json(tmp_path / "runs/fakesv/teacher/report.json")["examples_kept"] == 10
    # The teacher is asked for by itself, so its first call needs no probe before it.
    assert {body["model"] for body in server.probes} == {"kimi-k3"}
    assert len(list(tmp_path.glob("runs/fakesv-ablations/ablate/seed-*/*/variant.json"))) == 18
    assert "92.62" in (tmp_path / "paper/report.html").read_text()
