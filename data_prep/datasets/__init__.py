"""Readers of the datasets as they are published."""

__all__: list[str] = []
