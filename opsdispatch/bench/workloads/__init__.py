"""The inputs that are measured: row counts, graphs and sequences."""
