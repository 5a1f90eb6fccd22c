"""For each primitive, the choice of a variant and the launches that run it."""
