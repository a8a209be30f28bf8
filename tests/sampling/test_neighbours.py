"""What the rollouts of a wave share, and what they must not."""

import pytest

from conversations import CONTEXT, REPLY, as_on_a_gpu, assert_same, new_sampler
from sieve_jax.agent.transcript import Transcript
from sieve_jax.sampling.scheduler import Request
from tiny_models import SYSTEM, TURNS, load

SLOW = "Qwen3.5", "Qwen3.5, fused", "bfloat16"
OPENING = 19  # Two whole rows of a prefill, and a part of one.


@pytest.fixture(
    scope="module",
    params=["blockwise", "fused", *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)],
)
def model(request, qwen_folder):
    if request.param == "bfloat16":
        return load(qwen_folder, "bfloat16", page_tokens=32, prefill_tokens=128, wave=8)
    found = request.getfixturevalue("hybrid" if "3.5" in request.param else "qwen")
    return as_on_a_gpu(found) if "fused" in request.param else found


def play(model, sampler, seeds, opening=OPENING):
    """Two turns of each seed's own length, under one of two system prompts. 9 opens as 1 does."""
    chats, turns = {seed: Transcript() for seed in seeds}, dict.fromkeys(seeds, 0)
    for seed, chat in chats.items():
        system = f"{'AB'[seed % 2]} {SYSTEM}"
        chat.add_turn(model.chat, system, ["?!" * 3 * (seed % 8), *TURNS[0]], CONTEXT - 2 * REPLY)
    while waiting := [seed for seed in seeds if turns[seed] < 2]:
        requests = [Request(s, chats[s].tokens, (s,), opening=opening) for s in waiting]
        for seed, reply in zip(waiting, sampler.reply(requests), strict=True):
            if reply:
                chats[seed].add_reply(*reply)
                turns[seed] += 1
                if turns[seed] == 2:
                    sampler.release(seed)
                else:
                    assert chats[seed].add_turn(model.chat, "", ["!?" * 2 * seed], CONTEXT - REPLY)
    return list(chats.values())


@pytest.mark.parametrize("cache_tokens", [0, 384])
def test_no_bit_of_a_steady_reply_depends_on_its_neighbours(model, cache_tokens):
    def steady(seeds):
        return play(model, new_sampler(model, steady=True, cache_tokens=cache_tokens), seeds)

    together = steady(range(10))
    assert steady(range(9, 0, -2)) == together[9:0:-2]
    assert [*steady([0]), *steady([7])] == [together[0], together[7]]


def test_a_wave_reads_each_system_prompt_once(model):
    sharing, apart = (new_sampler(model, steady=True) for _ in range(2))
    shared, whole = play(model, sharing, range(5)), play(model, apart, range(5), opening=0)
    assert_same(shared, whole)
    assert apart.prefilled - sharing.prefilled == (5 - 2) * 16
