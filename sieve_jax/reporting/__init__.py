"""Tables, figures and pages, from stored results. Nothing here loads a model."""

__all__: list[str] = []
