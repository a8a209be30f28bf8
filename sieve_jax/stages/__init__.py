"""The four training stages."""

__all__: list[str] = []
