"""The local page of `view`. Start at `server.py`."""

__all__: list[str] = []
