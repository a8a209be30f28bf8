"""The agent and the verifier: prompts, transcripts, policies and the rollout loop."""

__all__: list[str] = []
