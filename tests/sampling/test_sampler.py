"""The sampler, against the trainer and against faults that other trainers have shipped."""

import numpy as np
import pytest

from conversations import converse, new_sampler, trainer_logps
from sieve_jax.errors import UserError
from sieve_jax.models.chat import Tokens
from sieve_jax.sampling.draw import draw
from tiny_models import SYSTEM, TURNS, UNUSED_ROWS, picture, trained_adapters


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_sampler_and_trainer_agree_over_three_turns_with_images(qwen, temperature):
    chats = converse(qwen, new_sampler(qwen), range(3), temperature)
    assert len({chat.tokens for chat in chats}) == 3
    for chat, logps in zip(chats, trainer_logps(qwen, chats, temperature), strict=True):
        np.testing.assert_allclose(chat.sampled_logps, logps, atol=1e-4)


def test_log_probs_ignore_bucket_padding_and_neighbours(qwen):
    (short,) = converse(qwen, new_sampler(qwen), [0], turns=TURNS[2:])
    (longer,) = converse(qwen, new_sampler(qwen), [1], turns=TURNS[:1])
    longer.tokens += Tokens((7,) * (128 - len(longer.tokens)))
    assert len(short.tokens) <= 64
    alone, together = trainer_logps(qwen, [short])[0], trainer_logps(qwen, [longer, short])[1]
    np.testing.assert_allclose(alone, together, atol=1e-5)


def test_a_rollout_is_the_same_alone_in_a_group_and_in_a_cache_too_small_for_all(qwen):
    (alone,) = converse(qwen, new_sampler(qwen), [5])
    roomy, tight = new_sampler(qwen), new_sampler(qwen, cache_tokens=384)
    together, in_waves = converse(qwen, roomy, range(8)), converse(qwen, tight, range(8))
    assert together[5].tokens == alone.tokens
    assert [chat.tokens for chat in in_waves] == [chat.tokens for chat in together]
    assert tight.prefilled > roomy.prefilled  # Some gave up their pages, and were read again.


def test_a_cache_too_small_for_one_rollout_names_the_setting(qwen):
    with pytest.raises(UserError, match=r"runtime\.cache_tokens"):
        new_sampler(qwen, cache_tokens=64)


def test_no_token_is_read_twice_and_a_group_reads_its_first_turn_once(qwen):
    sampler = new_sampler(qwen)
    chats = converse(qwen, sampler, range(8))
    first = len(qwen.chat.opening(SYSTEM, TURNS[0]))
    prompts = sum(len(chat.tokens) - len(chat.generated) - first for chat in chats)
    assert sampler.prefilled == first - 1 + prompts


def test_a_frame_is_encoded_once_for_all_rollouts_turns_and_the_update(qwen):
    before = qwen.images.encoded
    turns = [["One ", picture(41, 77)], ["Two ", picture(77, 41), picture(41, 77)]]
    trainer_logps(qwen, converse(qwen, new_sampler(qwen), range(4), turns=turns))
    assert qwen.images.encoded - before == 2


def test_image_tokens_and_rows_without_a_token_have_no_probability(qwen):
    banned = {
        qwen.spec.decoder.image_token,
        *np.arange(len(qwen.chat.allowed_tokens))[-UNUSED_ROWS:],
    }
    chats = converse(qwen, new_sampler(qwen), range(24), temperature=100.0)
    sampled = [chat.tokens.ids[at] for chat in chats for at in chat.generated]
    assert len(sampled) > 700 and not banned & set(sampled)
    # Nearly uniform, so the log-probs count the tokens that can be drawn.
    drawable = np.exp(-np.concatenate(trainer_logps(qwen, chats[:4], 100.0)).mean())
    assert drawable == pytest.approx(qwen.chat.allowed_tokens.sum(), abs=3)


def test_sampling_never_drops_out(qwen):
    noisy = qwen.with_adapters(trained_adapters(qwen.spec, dropout=0.5))
    with_dropout, without = (converse(m, new_sampler(m), [0])[0] for m in (noisy, qwen))
    assert with_dropout == without


def test_new_lengths_compile_nothing(qwen, compiles):
    for rollouts in (2, 8):
        converse(qwen, new_sampler(qwen), range(rollouts))
    compiles.clear()
    for extra in range(1, 40, 6):
        converse(
            qwen, new_sampler(qwen), range(1 + extra % 8), turns=[["?" * extra], ["!" * extra]]
        )
    assert not compiles


def test_the_cache_is_updated_in_place(qwen):
    sampler = new_sampler(qwen)
    places = [pool.unsafe_buffer_pointer() for pool in sampler._cache]
    converse(qwen, sampler, range(2))
    assert [pool.unsafe_buffer_pointer() for pool in sampler._cache] == places


def test_draws_follow_the_nucleus():
    probs = np.tile(np.float32([0.1, 0.0, 0.5, 0.25, 0.15]), (1000, 1))
    uniform = (np.arange(1000, dtype="f4") + 0.5) / 1000
    counts = {
        top_p: np.bincount(draw(probs, np.full(1000, top_p, "f4"), uniform), minlength=5).tolist()
        for top_p in (1.0, 0.8, 0.01)
    }
    assert counts == {
        1.0: [100, 0, 500, 250, 150],
        0.8: [0, 0, 556, 277, 167],
        0.01: [0, 0, 1000, 0, 0],
    }
