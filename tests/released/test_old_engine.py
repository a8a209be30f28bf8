"""Programs that were written for the first release's engine."""

import jax
import numpy as np

from sieve_jax.models.kernels import Kernel
from sieve_jax.models.model import Span
from sieve_jax.models.scoring import score
from sieve_jax.stages.sft import next_token_loss
from tiny_models import SYSTEM, TURNS, transcript


def test_the_old_decode_program_gives_the_new_sampler_s_reply(qwen):
    from sieve_jax.models import decoding
    from sieve_jax.models.cache import PagePool, cache_shape, copy_page, empty_cache
    from sieve_jax.models.sampler import Request, Sampler

    prompt = qwen.chat.opening(SYSTEM, TURNS[0])
    (expected,) = Sampler(qwen, qwen.mesh, 256, 12).reply([Request(0, prompt, (3,))])

    weights, last = (qwen.decoder, qwen.adapters), len(prompt) - 1
    cache = empty_cache(cache_shape(qwen.spec.decoder, 3, 128, np.dtype("f4"), qwen.mesh))
    read, copied = PagePool(3).take(2)
    inputs = qwen.inputs([Span(prompt, 0, last)], 1, last, qwen.mesh)
    cache = decoding.prefill(*weights, cache, inputs, np.int32([[read]]), np.arange(last)[None])
    uniforms = np.random.default_rng([3, len(prompt)]).random((1, 12)).astype("f4")
    start = np.int32([[prompt.ids[-1]], [last], qwen.positions(prompt, last, last + 1)[:, 0]])
    rows = decoding.Rows(np.int32([[copied]]), *start, *np.ones((2, 1), "f4"), uniforms)
    _, ids, _ = decoding.decode(
        *weights,
        copy_page(cache, read, copied),
        rows,
        qwen.chat.sayable,
        qwen.chat.end_of_turn,
        None,
    )
    assert tuple(ids[ids >= 0].tolist()) == expected.ids


def test_the_old_batches_score_as_the_new_do(qwen):
    from sieve_jax.stages.batches import Row, micro_batches
    from sieve_jax.stages.learner import Learner

    chat, scorer = transcript(qwen), jax.jit(score, static_argnums=6)
    ((places, batch),) = micro_batches(qwen, [Row(chat)], 8)
    fixed = qwen.chat.sayable, 1.0, Kernel(qwen.kernel, qwen.mesh)
    logp = scorer(qwen.decoder, qwen.adapters, batch.inputs, batch.generated, *fixed).logp
    (expected,) = Learner(qwen, "adapters", next_token_loss, 8).logps([Row(chat)])
    np.testing.assert_allclose(np.asarray(logp)[places[0], chat.generated], expected, atol=1e-5)


def test_features_still_come_to_the_host_without_padding(qwen):
    picture = TURNS[0][1]
    (features,) = qwen.images.features([picture], qwen.mesh).values()
    assert isinstance(features, np.ndarray)
    assert features.shape == (np.prod(qwen.chat.images.grid(picture)), 3, qwen.spec.decoder.width)
