"""A run's folder, and the steps that fill it. Start at `graph.py`."""

__all__: list[str] = []
