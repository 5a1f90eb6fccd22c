"""The cases: a module named after each primitive, and the shapes and data that they share."""
