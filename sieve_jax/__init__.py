"""SIEVE in JAX: an agent reads a few pieces of a short video, and a verifier judges its claim."""

from sieve_jax import _released as _released  # Lets earlier releases' modules be imported.
