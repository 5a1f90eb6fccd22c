"""The signal that a model must run eagerly."""


class Refusal(Exception):
    """Its message says why. It is no `RuntimeError`, which PyG would take for one of torch's."""
