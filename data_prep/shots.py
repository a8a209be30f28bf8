"""Per-frame scores become the frames at which shots start."""

import numpy as np

__all__ = ["TRANSITION_THRESHOLD"]

TRANSITION_THRESHOLD = 0.5


def starts_after_transitions(probabilities: np.ndarray) -> np.ndarray:
    """TransNetV2 marks the frames of each transition; a shot starts on the frame after."""
    marked = probabilities > TRANSITION_THRESHOLD
    return np.flatnonzero(marked[:-1] & ~marked[1:]) + 1


def starts_at_jumps(differences: np.ndarray) -> np.ndarray:
    """Hard cuts without a model: frames that change far more than those around them.

    It misses dissolves and wipes, which is why the paper's presets need TransNetV2.
    """
    reach, least, ratio = 3, 0.06, 3.0
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(differences, reach), 2 * reach + 1)
    around = np.delete(windows, reach, axis=1).max(axis=1)
    return np.flatnonzero((differences > least) & (differences > ratio * around))
