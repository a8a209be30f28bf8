"""The page, served by the command and used in a real browser."""

import dataclasses
import http.client
import json
import shutil
import subprocess
from urllib.parse import urlsplit

import pytest
from browser import CHROMIUM, browser

from sieve_jax import EvidenceStore, files, write_store
from support import ROOT, SHARED, command_line, needs_shared

MARKUP = "<img src=x onerror=alert(1)> **辟谣** $x$ [a](b)"


@pytest.fixture(scope="module")
def served(tiny_run, tmp_path_factory):
    home = tmp_path_factory.mktemp("view")
    run = shutil.copytree(tiny_run, home / "run")
    store = EvidenceStore(tiny_run / "evidence")
    examples = [
        dataclasses.replace(example, claim=f"{MARKUP} {example.id}")
        for split in store.splits
        for example in store.split(split)
    ]
    write_store(run / "evidence", examples, source=store.source)
    files.write_rows(run / "evidence/failures.jsonl", [{"video": "a.mp4", "error": MARKUP}], 1)
    (home / "private.txt").write_text("private")
    flags = "run", "--json", f"--config.prep.ocr_models={ROOT / '.cache/ocr'}"
    with subprocess.Popen(command_line("view", *flags), stdout=subprocess.PIPE, cwd=home) as server:
        try:
            yield json.loads(server.stdout.readline())["url"], home
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def tab(served, tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    with browser(tmp_path_factory.mktemp("profile")) as tab:
        tab.open(served[0], 1280, 1000)
        tab.until("document.querySelector('#count').innerText.startsWith('24 episodes')")
        yield tab
    urls = [each["request"]["url"] for each in tab.seen("Network.requestWillBeSent")]
    assert not [url for url in urls if not url.startswith((served[0], "data:", "blob:"))]
    assert not tab.seen("Page.javascriptDialogOpening")


def named(selector, text):
    every = f"[...document.querySelectorAll('{selector}')]"
    return f"{every}.findLast(e => e.innerText.trim() == {json.dumps(text)})"


def inside(name, selector):
    return (
        f"document.querySelector('#{name} iframe').contentDocument.querySelectorAll('{selector}')"
    )


def test_a_rollout_is_found_and_shown_with_its_group(tab, served):
    log = served[1] / "run/grpo/rollouts/step_00002.jsonl"
    logged = [json.loads(line) for line in log.read_text().splitlines()][:4]
    tab.type("#words input, #words textarea", f"(b) {logged[0]['id']}")
    tab.until("parseInt(document.querySelector('#count').innerText) < 24")
    tab.click(named("#episodes span", "2.1"))
    titles = tab.until(f"[...{inside('beside', 'h3')}].map(e => e.innerText).join('|')")
    assert titles.split("|") == [
        f"Rollout 2.{line} reward {row['reward']:.3f}, advantage {row['advantage']:+.2f}"
        for line, row in enumerate(logged, 1)
    ]
    claim = f"{MARKUP} {logged[0]['id']}"
    assert tab.value(f"{inside('beside', 'h1')}[0].innerText") == claim
    assert claim in tab.value("document.querySelector('#episodes').innerText")
    tab.click(named("button[role=tab]", "Transcript"))
    said = tab.until("document.querySelector('#transcript textarea').value")
    assert all(text in said for text in ("**辟谣** $x$ [a](b)", *logged[0]["replies"]))


def test_the_evidence_and_the_failed_videos_are_shown(tab):
    tab.click(named("button[role=tab]", "Evidence"))
    tab.click(named("#examples span", "train-1"))
    assert tab.until(f"{inside('cells', 'h1')}[0].innerText") == f"{MARKUP} train-1"
    assert tab.until(f"{inside('cells', '.cells img')}[0].naturalWidth")
    assert tab.until(f"document.querySelector('#failed').innerText.includes({json.dumps(MARKUP)})")


def test_it_serves_no_other_file_and_no_other_host_s_page(served):
    def status(path, **headers):
        connection = http.client.HTTPConnection(urlsplit(served[0]).netloc)
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status

    assert urlsplit(served[0]).hostname == "127.0.0.1" and status("/") == 200
    assert status(f"/gradio_api/file={served[1]}/private.txt") == 403
    assert status("/", Host="elsewhere.example") == 400


@pytest.mark.slow
@needs_shared
def test_a_video_is_checked_after_a_file_that_is_none(tab, served):
    def check(path):
        tab.upload("#video input[type=file]", path)
        tab.until("document.querySelector('#player')")
        tab.click("document.querySelector('#check')")

    tab.click(named("button[role=tab]", "Check a video"))
    tab.type("#claim input, #claim textarea", MARKUP)
    check(served[1] / "private.txt")
    assert tab.until("document.querySelector('#status .error').innerText").startswith("private.txt")
    tab.click("document.querySelector('#video button[aria-label=Clear]')")
    tab.until("!document.querySelector('#player')")
    check(SHARED / "data/clips/rabbit_figurine.webm")
    assert tab.until(f"{inside('result', 'h1')}[0].innerText", seconds=300) == MARKUP
    assert "calibrated" in tab.value(f"{inside('result', '.verdict')}[0].innerText")
    cell = f"[...{inside('result', 'td a')}].at(-1)"
    start = tab.until(f"document.querySelector('#player').readyState && +{cell}.dataset.start")
    tab.until(f"!{cell}.click()")
    assert tab.value("document.querySelector('#player').currentTime") == pytest.approx(start, abs=1)
