"""For each primitive, the call that runs it."""
