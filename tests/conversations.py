"""Has a small model chat through the sampler, and scores the result with the trainer."""

import dataclasses

import numpy as np
from ml_collections import ConfigDict

from sieve_jax.agent.transcript import Transcript
from sieve_jax.sampling.drafts import GAP, START
from sieve_jax.sampling.sampler import Sampler
from sieve_jax.sampling.scheduler import Request
from sieve_jax.stages.sft import next_token_loss
from sieve_jax.training.batches import Row
from sieve_jax.training.learner import Learner
from tiny_models import SYSTEM, TURNS

CONTEXT, REPLY = 256, 12


def new_sampler(model, steady=False, **runtime):
    model = dataclasses.replace(model, runtime=ConfigDict(model.runtime.to_dict() | runtime))
    return Sampler(model, model.mesh, CONTEXT, REPLY, steady)


def converse(model, sampler, seeds, temperature=1.0, turns=TURNS, options=lambda seed, turn: {}):
    """One rollout a seed. Each goes on at its own pace, as in the rollout loop."""
    chats, said = {seed: Transcript() for seed in seeds}, dict.fromkeys(seeds, 0)
    for chat in chats.values():
        chat.add_turn(model.chat, SYSTEM, turns[0], CONTEXT)
    while waiting := [seed for seed in seeds if said[seed] < len(turns)]:
        requests = [
            Request(seed, chats[seed].tokens, (seed,), temperature, **options(seed, said[seed]))
            for seed in waiting
        ]
        for seed, reply in zip(waiting, sampler.reply(requests), strict=True):
            if reply:
                chats[seed].add_reply(*reply)
                said[seed] += 1
                if said[seed] < len(turns):
                    chats[seed].add_turn(model.chat, SYSTEM, turns[said[seed]], CONTEXT)
                else:
                    sampler.release(seed)
    return list(chats.values())


def trainer_logps(model, chats, temperature=1.0, batch=8):
    learner = Learner(model, "adapters", next_token_loss, batch, temperature)
    return learner.logps([Row(chat) for chat in chats])


def as_on_a_gpu(model, **changes):
    runtime = model.runtime.copy_and_resolve_references()
    runtime.update(changes)
    return dataclasses.replace(model, kernel="cudnn_emulated", runtime=runtime)


def replies_of(chat):
    breaks = np.flatnonzero(np.diff(chat.generated) > 1) + 1
    return [[chat.tokens.ids[at] for at in reply] for reply in np.split(chat.generated, breaks)]


def partly_right(chats):
    """Templates with some of the tokens to come, and wrong ones and gaps between them."""

    def options(seed, turn):
        rng, ids = np.random.default_rng([seed, turn]), replies_of(chats[seed])[turn]
        guesses = [rng.choice([token, 9, GAP], p=[0.8, 0.1, 0.1]) for token in ids]
        return {"template": (START, *guesses, 9, 9, 9)}

    return options


def assert_same(found, expected):
    assert [chat.tokens for chat in found] == [chat.tokens for chat in expected]
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one.sampled_logps, other.sampled_logps, atol=1e-4)
