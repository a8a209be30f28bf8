"""Every setting, and the presets, one a file."""

__all__ = ["PRESETS"]

PRESETS = ("demo", "search", "rendered", "smol", "fakesv", "fakett", "fakevv")
