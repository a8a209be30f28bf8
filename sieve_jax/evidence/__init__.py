"""The record types, and their TFRecord store."""

__all__: list[str] = []
