"""Runs all edge types of a layer as one program on one graph plan."""
