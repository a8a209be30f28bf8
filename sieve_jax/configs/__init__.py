"""Every setting, and the presets, one a file."""

__all__ = ["PRESETS"]

PRESETS = ("demo", "smol", "fakesv", "fakett", "fakevv")
