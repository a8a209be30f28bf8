"""Where each released module and name is now. All paths are under `sieve_jax`."""

__all__: list[str] = []

_REPORTING = "comparison figures formats heat_maps paper report_tables tables trail_page trail_text"
_TRAIN = "check_inputs check_players teacher sft_agent agent_rollouts judged sft_verifier grpo"

# Each module that is gone, and its new homes. Of two that have a name, the first wins.
MODULES = {
    "configs.flags": "cli.command",
    **{f"evaluation.{name}": f"reporting.{name}" for name in _REPORTING.split()},
    "models.budget": "diagnostics.memory",
    "models.cache": "_released.cache",
    "models.decoding": "_released.decoding",
    "models.grammar": "sampling.grammar",
    "models.hosts": "parallel.hosts",
    "models.memory": "models.activations sampling.cache",
    "models.sampler": "sampling.sampler",
    "models.sharding": "parallel.sharding _released.batches",
    "models.stand_ins": "models.families.qwen3_vl_stand_ins",
    "stages.batches": "_released.batches",
    "stages.checkpoints": "training.checkpoints",
    "stages.learner": "training.learner",
    "stages.loop": "training.loop",
    "stages.metrics_log": "training.metrics_log",
    "stages.sifting": "stages.selection",
    "workflows.command_line": "cli.run_flags",
    "workflows.evaluate": "workflows.eval",
    "workflows.exchange": "workflows.export workflows.fetch",
    "workflows.exhaustive": "",
    "workflows.logged": "workflows.trail",
    "workflows.paid": "_released.steps runs.costs",
    "workflows.parity": "diagnostics.parity",
    "workflows.predictions": "_released.renamed runs.predictions",
    "workflows.rescore": "workflows.ablate",
    "workflows.run": "_released.steps parallel.out_of_memory",
    "workflows.shelf": "runs.loader",
    "workflows.sources": "runs.sources runs.borrowing runs.preparation",
    "workflows.startup": "cli.startup",
    "workflows.steps": "runs.step_record runs.finishing",
    "workflows.sweep": "workflows.ablate",
    "workflows.teaching": "_released.steps",
    "workflows.trained": "runs.trained runs.step_record",
    "workflows.trial": "diagnostics.hardware",
}

# By module: each name that it no longer has, as `module:name`. A member may give a new name alone.
NAMES = {
    "agent.results": {
        "conclude": "agent.results:judge_episodes",
        "pooled": "agent.results:gather_results",
    },
    "agent.prompts": {name: f"_released.renamed:{name}" for name in ("VERIFIER", "JUDGE")},
    "agent.verifier": {"answered": "agent.verifier:labelled_transcript"},
    "configs.teaching": {"check_teaching": "configs.checks:check_config"},
    "models.chat": {"Chat.sayable": "allowed_tokens"},
    "models.layers": {
        "COSTLY": "models.layers:KEPT_TAG",
        "costly": "models.layers:keep_for_backward",
        "costly_residual": "models.layers:keep_residual",
    },
    "models.scoring": {name: f"_released.renamed:{name}" for name in ("policy_logits", "score")},
    "models.spec": {"FAMILIES": "_released.renamed:FAMILIES", "read_spec": "models.hub:read_spec"},
    "models.towers": {
        "QwenTower": "models.families.qwen3_vl:QwenTower",
        "IdeficsTower": "models.families.idefics3:IdeficsTower",
    },
    "runs.run": {
        "Run.shelf": "models",
        "Run.step": "_released.steps:step",
        "Run.check_data": "_released.steps:check_data",
    },
    "stages.grpo": {"reinforce": "stages.grpo:train_grpo"},
    "stages.judge": {"worth_judging": "_released.renamed:worth_judging"},
    "stages.sifting": {"Sifted": "stages.selection:Selection"},
    "workflows.ablate": {"Sweep.conclude": "report"},
    "workflows.command_line": {"train_until": "_released.steps:train_until"},
    "workflows.exhaustive": {
        "STEP": "runs.graph:EXHAUSTIVE",
        "train_verifier": "workflows.eval:train_exhaustive_verifier",
    },
    "workflows.report": {"save_figures": "reporting.figures:save_figures"},
    "workflows.shelf": {"Shelf": "runs.loader:ModelLoader"},
    "workflows.train": {name: f"_released.steps:{name}" for name in _TRAIN.split()},
    "workflows.trial": {"trial": "diagnostics.hardware:try_lengths"},
}
