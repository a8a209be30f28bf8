"""Preparation's settings are checked with all others, by `sieve_jax.configs.checks`."""

from sieve_jax.configs.checks import check_config as check_settings  # noqa: F401 - A released name.

__all__: list[str] = []
