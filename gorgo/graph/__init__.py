"""Nodes, dimensions, dtypes and traversal."""
