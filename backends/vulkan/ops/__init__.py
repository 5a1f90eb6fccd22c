"""For each primitive, the choice of a variant and the dispatches that run it."""
