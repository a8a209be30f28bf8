"""A process that runs JAX takes most of each GPU, and keeps torch out."""

import sys

__all__ = ["GPU_MEMORY_FRACTION", "import_without_torch"]

GPU_MEMORY_FRACTION = 0.92  # JAX's own default is 0.75. The rest is for CUDA and NCCL.


def import_without_torch() -> None:
    """Imports the two libraries that would load torch, whose CUDA libraries clash with JAX's.

    Each looks for it only once, so it is hidden for that moment. If it is loaded, it is left alone.
    """
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import tensorboardX  # noqa: F401
        import transformers

        transformers.is_torch_available()
    finally:
        del sys.modules["torch"]
