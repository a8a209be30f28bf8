"""How work is spread over devices."""

__all__: list[str] = []
