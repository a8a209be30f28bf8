import chex
import jax
import numpy as np
from absl.testing import parameterized

from sieve_jax import reward
from sieve_jax.env import EpisodeStats
from sieve_jax.reward import Outcome, RewardWeights

BOTH = chex.variants(with_jit=True, without_jit=True)
WORKED = {"reads": 3, "visual_reads": 1, "images": 2, "slots": 2, "channels": 3, "novel_chars": 90}
ONE_READ = {"reads": 1, "slots": 1, "channels": 1}
FULL = {**WORKED, "visual_reads": 2, "novel_chars": 180}  # Q = 1.


def stats(**counts):
    return EpisodeStats(**dict.fromkeys(EpisodeStats._fields, 0) | counts)


class RewardTest(chex.TestCase):
    @BOTH
    @parameterized.parameters(
        (WORKED, 0.65),
        (ONE_READ, 0.2 * 0.5 + 0.1 / 3),
        ({"novel_chars": 179}, 0.4475),
        ({"novel_chars": 180}, 0.45),
        ({"novel_chars": 999}, 0.45),
        ({"visual_reads": 1, "images": 1}, 0.125),
        ({"visual_reads": 1, "images": 3}, 0.1875),
        ({"visual_reads": 2, "images": 2}, 0.25),
        ({"visual_reads": 1, "images": 4}, 0.25),
        ({"visual_reads": 5, "images": 9}, 0.25),
        ({"slots": 2, "channels": 1}, 0.15),
        ({"slots": 3, "channels": 1}, 0.2),
        ({"slots": 9, "channels": 4}, 0.2),
        ({"reads": 3}, 0.1),
        ({"reads": 4}, 0.1),
    )
    def test_coverage(self, counts, expected):
        found = self.variant(reward.coverage)(stats(**counts), RewardWeights())
        self.assertAlmostEqual(float(found), expected, 6)

    @BOTH
    @parameterized.parameters(
        (WORKED, Outcome.CORRECT, 0.685),
        ({**ONE_READ, "repeats": 1}, Outcome.CORRECT, 0.216667),
        ({**FULL, "reads": 13}, Outcome.CORRECT, 0.86),
        ({**FULL, "reads": 14}, Outcome.CORRECT, 0.85),
        ({**FULL, "reads": 24, "forced": True}, Outcome.CORRECT, 0.82),
        ({**WORKED, "invalid": 1}, Outcome.CORRECT, 0.535),
        ({**WORKED, "invalid": 3}, Outcome.CORRECT, 0.385),
        ({**WORKED, "repeats": 3}, Outcome.CORRECT, 0.485),
        ({}, Outcome.CORRECT, -1.0),
        ({"invalid": 1}, Outcome.UNPARSABLE, -1.15),
        ({**WORKED, "invalid": 1}, Outcome.UNPARSABLE, -1.0),
        ({**WORKED, "forced": True}, Outcome.INCORRECT, -1.0),
        ({**WORKED, "repeats": 1}, Outcome.INCORRECT, -1.08),
        ({**WORKED, "invalid": 1, "repeats": 1}, Outcome.INCORRECT, -1.2),
    )
    def test_reward(self, counts, outcome, expected):
        found = self.variant(reward.reward)(stats(**counts), int(outcome), RewardWeights())
        self.assertAlmostEqual(float(found), expected, 5)

    @BOTH
    def test_a_right_verdict_without_evidence_is_not_correct(self):
        is_correct = self.variant(reward.is_correct)
        self.assertFalse(is_correct(stats(), int(Outcome.CORRECT)))
        self.assertTrue(is_correct(stats(**ONE_READ), int(Outcome.CORRECT)))

    def test_an_ablation_is_a_vmap(self):
        full = RewardWeights()
        ablated = (f(full) for f in (reward.outcome_only, reward.no_coverage, reward.no_penalties))
        grid = jax.tree.map(lambda *x: np.array(x), full, *ablated, full._replace(correct=5.0))
        found = jax.vmap(reward.reward, (None, None, 0))(stats(**WORKED), 0, grid)
        np.testing.assert_allclose(found, [0.685, 0.2, 0.165, 0.72, 1.0], atol=1e-6)

    def test_changing_a_weight_does_not_recompile(self):
        chex.clear_trace_counter()
        scored = jax.jit(chex.assert_max_traces(reward.reward, n=1))
        found = [scored(stats(**WORKED), 0, RewardWeights(coverage=w)) for w in (0.8, 0.4)]
        np.testing.assert_allclose(found, [0.685, 0.425], atol=1e-6)


def test_the_parts_sum_to_the_reward():
    rng, weights = np.random.default_rng(0), reward.RewardWeights()
    counts = rng.integers([4, 3, 6, 3, 3, 300, 2, 2, 2, 1], size=(500, 10)).T
    given = EpisodeStats(*counts), rng.integers(3, size=500), weights
    parts, whole = (jax.vmap(f, (0, 0, None))(*given) for f in (reward.parts, reward.reward))
    np.testing.assert_allclose(np.clip(sum(parts.values()), -1.2, 1), whole, atol=1e-6)
