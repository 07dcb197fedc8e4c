"""Loops and branches that stay in the graph."""
