"""Workloads, peers and floors. Every measured figure comes from here."""
