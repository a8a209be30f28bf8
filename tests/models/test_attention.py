import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sieve_jax.errors import UserError
from sieve_jax.models import kernels
from sieve_jax.models.attention import blockwise
from sieve_jax.models.buckets import length_bucket
from sieve_jax.models.layers import keep_for_backward


@pytest.mark.parametrize("tokens", [16, 48])
def test_blockwise_equals_dense_attention_and_so_do_its_gradients(tokens):
    rng = np.random.default_rng(tokens)
    q, k, v, grad = (rng.normal(size=(2, tokens, h, 8)).astype("f4") for h in (6, 2, 2, 6))

    def results(attend):
        out, backward = jax.vjp(attend, q, k, v)
        return out, *backward(grad)

    ours = jax.jit(lambda: results(lambda *qkv: blockwise(*qkv, block=16)))()
    dense = jax.jit(lambda: results(lambda *x: jax.nn.dot_product_attention(*x, is_causal=True)))()
    for found, expected in zip(ours, dense, strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_costly_product_is_kept_for_the_backward_pass_and_its_gradient_is_unchanged(dtype):
    rng = np.random.default_rng(0)
    x, weight = (jnp.asarray(rng.normal(size=shape), dtype) for shape in [(1, 16, 2, 8), (8, 8)])

    def loss(x, mark=keep_for_backward):
        y = mark(x @ weight)
        return jnp.square(blockwise(y, y, y, block=16)).sum()

    kept = jax.checkpoint(loss, policy=jax.checkpoint_policies.save_only_these_names("costly"))
    ours, plain = jax.grad(kept), jax.grad(lambda x: loss(x, mark=lambda y: y))
    products = [str(jax.make_jaxpr(f)(x)).count("dot_general") for f in (ours, plain)]
    assert products[0] == products[1]
    found, expected = (np.float32(jax.jit(f)(x)) for f in (ours, plain))
    np.testing.assert_allclose(found, expected, rtol=0.02, atol=0.05)


def test_the_tpu_kernel_agrees_when_interpreted(qwen):
    assert kernels.kernel_error("splash", qwen.mesh, qwen.spec.decoder, jnp.float32) < 1e-4


def test_a_kernel_that_cannot_run_falls_back_unless_it_was_asked_for(qwen, monkeypatch, caplog):
    setting = qwen.mesh, qwen.spec.decoder, jnp.bfloat16
    with pytest.raises(UserError, match="cudnn kernel fails here"):
        kernels.choose_kernel("cudnn", *setting)
    monkeypatch.setitem(kernels._NATIVE, "cpu", "cudnn")
    assert kernels.choose_kernel("auto", *setting) == "blockwise"
    assert "Using blockwise attention" in caplog.text


def test_a_kernel_that_is_wrong_is_not_used(qwen, monkeypatch):
    monkeypatch.setattr(kernels, "_cudnn", jax.nn.dot_product_attention)  # Not causal.
    with pytest.raises(UserError, match="differs from blockwise"):
        kernels.choose_kernel("cudnn", qwen.mesh, qwen.spec.decoder, jnp.float32)


def test_few_buckets_cover_the_paper_s_context():
    buckets = {tokens: length_bucket(tokens) for tokens in range(1, 32_769)}
    assert len(set(buckets.values())) == 28
    assert all(n <= size <= max(128, 1.5 * n) and size % 64 == 0 for n, size in buckets.items())
