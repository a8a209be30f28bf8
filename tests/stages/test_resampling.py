"""`dapo` samples again until its batch is full."""

import numpy as np
import pytest

from sieve_jax import EvidenceStore, Run, Sources, load_run, train
from sieve_jax.algorithms import ALGORITHMS
from sieve_jax.models.features import ImageEncoder
from sieve_jax.stages import grpo_step as stage
from sieve_jax.stages.grpo_update import grpo_learner
from sieve_jax.stages.trajectories import TrainingSet
from sieve_jax.training import loop
from support import tiny_config

EXAMPLES, SIZE, ROUNDS = 2, 4, ALGORITHMS["dapo"].rounds
# Hot enough that about every other group of this agent is mixed.
DAPO = {"grpo__algorithm": "dapo", "grpo__filter": True, "grpo__temperature": 1.6}


@pytest.fixture(scope="module")
def step(tiny_run):
    """Takes a step from the SFT agent. Gives what is logged, and the rows that it trained on."""
    models, training = (
        Run(tiny_config(), tiny_run).models,
        TrainingSet(EvidenceStore(tiny_run / "evidence")),
    )
    agent = models.before_grpo(tiny_run / "sft_agent", tiny_run / "grpo")
    verifier = models.after_sft("verifier", tiny_run / "sft_verifier")

    def take(number, **changes):
        config = tiny_config(**DAPO | changes)
        learner, rows = grpo_learner(agent, config), []
        learner.update = lambda batch, *_: rows.extend(batch) or {"non_finite": 0}
        return *stage.grpo_step(number, learner, verifier, {}, training, config), rows

    return take


def by_group(judged, value):
    return np.reshape([value(result) for result in judged], (-1, SIZE))


def test_it_trains_on_the_first_mixed_groups_and_samples_no_round_too_many(step):
    rounds, spare = [], []
    for number in range(6):
        judged, metrics, rows = step(number)
        right = by_group(judged, lambda r: r.verdict == r.label and bool(r.reads))
        mixed = np.flatnonzero(right.any(1) & ~right.all(1))
        chosen = mixed[:EXAMPLES]
        assert len(right) == metrics["rounds"] * EXAMPLES
        assert len(chosen) == EXAMPLES and chosen[-1] >= len(right) - EXAMPLES
        assert np.flatnonzero(by_group(judged, lambda r: r.kept).any(1)).tolist() == list(chosen)
        assert [row.seed[-2:] for row in rows] == [(g, i) for g in chosen for i in range(SIZE)]
        assert [row.extras["advantage"] for row in rows] == [r.advantage for r in judged if r.kept]
        assert metrics["reward"] == pytest.approx(np.mean([r.reward for r in judged]), abs=1e-6)
        drawn = loop.order(16, 42, 0, 6 * ROUNDS * EXAMPLES)[number * ROUNDS * EXAMPLES :]
        pairs = set(zip(drawn, by_group(judged, lambda r: r.id)[:, 0], strict=False))
        assert len(pairs) == len(dict(pairs)) == len({name for _, name in pairs})
        rounds.append(metrics["rounds"])
        spare.append(len(mixed) - EXAMPLES)
    assert max(rounds) > 1 and max(spare) > 0


def test_a_step_follows_from_its_number(step):
    first, other, again = (step(number)[0] for number in (1, 0, 1))
    assert first == again and [r.id for r in first] != [r.id for r in other]


def test_on_an_accelerator_the_next_step_s_frames_are_resized_during_the_update(step, monkeypatch):
    asked, plain = [], {"grpo__algorithm": "sieve", "grpo__filter": False, "grpo__steps": 2}
    monkeypatch.setattr(stage, "compiles_ahead", lambda: True)
    monkeypatch.setattr(ImageEncoder, "expect_later", lambda _, some, __: asked.append(set(some)))
    _, (*_, rows) = step(0, **plain), step(1, **plain)
    shown = {placed.picture for row in rows for placed in row.transcript.tokens.pictures}
    (ahead,) = asked  # No step follows the last.
    assert shown and shown <= ahead


def test_it_gives_up_when_no_group_is_mixed(step):
    # At this temperature replies are noise, so no rollout reads anything.
    judged, metrics, rows = step(0, grpo__temperature=1e4)
    assert (metrics["rounds"], len(judged), rows) == (ROUNDS, ROUNDS * EXAMPLES * SIZE, [])


@pytest.mark.parametrize("changes", [{"grpo__algorithm": "sieve"}, {"grpo__filter": False}])
def test_nothing_else_samples_again(step, changes):
    assert step(0, grpo__temperature=1e4, **changes)[1]["rounds"] == 1


def test_a_resumed_run_logs_the_same_rounds(tiny_run, tmp_path):
    lent = Sources(evidence=tiny_run, agent=tiny_run, verifier=tiny_run)
    for name, steps in (("whole", 3), ("resumed", 2), ("resumed", 3)):
        config = tiny_config(**DAPO, grpo__steps=steps)
        train(Run(config, tmp_path / name, lent))
    whole, resumed = (load_run(tmp_path / name).rollouts() for name in ("whole", "resumed"))
    assert whole.equals(resumed) and len(whole) > 3 * EXAMPLES * SIZE
