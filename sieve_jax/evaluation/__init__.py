"""Metrics and the conditions that they compare. Nothing here trains."""

__all__: list[str] = []
