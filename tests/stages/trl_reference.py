"""Runs TRL's own code for advantages and losses, cut out of its trainers, on given numbers."""

import ast
import collections
from types import SimpleNamespace

import torch

from support import ROOT

# What TRL's manual gives for each.
SETTINGS = {
    "grpo": {},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {"importance_sampling_level": "sequence", "epsilon_low": 3e-4, "epsilon_high": 4e-4},
    "rloo": {},
}


class _Trainer(SimpleNamespace):
    def __getattr__(self, name):
        return None  # Every other feature is off.


def _functions(file):
    tree = ast.parse((ROOT / ".cache/trl" / file).read_bytes())
    return {node.name: node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}


def _run(statements, names):
    exec(compile(ast.Module(statements, []), "trl", "exec"), names)


def loss_and_gradient(algorithm, rewards, logp, old, mask, most_tokens):
    """`rewards` has a row a group; the rest have one a rollout. The gradient is by `logp`."""
    logp, old, mask = (torch.tensor(x, dtype=torch.float64) for x in (logp, old, mask))
    logp.requires_grad_()
    usual = {
        **{"loss_type": "grpo", "scale_rewards": "group", "importance_sampling_level": "token"},
        **{"epsilon_low": 0.2, "epsilon_high": 0.2, "beta": 0.0, "top_entropy_quantile": 1.0},
    }
    trainer = _Trainer(
        **usual | SETTINGS[algorithm],
        multi_objective_aggregation="sum_then_normalize",
        num_generations=rewards.shape[1],
        reward_weights=torch.ones(1, dtype=torch.float64),
        max_completion_length=most_tokens,
        model=_Trainer(),
        args=_Trainer(),
        accelerator=_Trainer(num_processes=1, gather=lambda x: x, reduce=lambda x, **_: x),
        _metrics={"eval": collections.defaultdict(list)},
        _calculate_rewards=lambda *_: torch.tensor(rewards, dtype=torch.float64).reshape(-1, 1),
        _get_per_token_logps_and_entropies=lambda *_, **__: (logp, 0 * old, None),
    )
    names = dict.fromkeys(["inputs", "prompts", "completions", "completion_ids_list"])
    names |= {"torch": torch, "self": trainer, "device": "cpu", "mode": "train"}
    utils = _functions("utils.py")
    theirs = _functions("rloo_trainer.py" if algorithm == "rloo" else "grpo_trainer.py")
    body = theirs["_generate_and_score_completions"].body
    first, last = (
        next(at for at, line in enumerate(body) if ast.unparse(line).startswith(start))
        for start in ("rewards_per_func = ", "advantages = torch.nan_to_num")
    )
    helpers = [utils[name] for name in ("nanstd", "nanmin", "nanmax")]
    _run([*helpers, theirs["_compute_loss"], *body[first : last + 1]], names)

    inputs = {
        **dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask),
        "advantages": names["advantages"],
        "old_per_token_logps": old,
        "old_logps": (old * mask).sum(1),
        "num_items_in_batch": mask.sum(),
    }
    loss = names["_compute_loss"](trainer, None, inputs)
    loss.backward()
    return loss.item(), logp.grad.numpy()
