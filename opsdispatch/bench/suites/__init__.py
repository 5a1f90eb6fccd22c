"""A module for each name in `SUITES`, and the products that several of them time."""
