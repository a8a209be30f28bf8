"""The parts of `doctor`: memory, the hardware check, and parity with transformers."""

__all__: list[str] = []
