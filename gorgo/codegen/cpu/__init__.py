"""Renders loop nests as C for a CPU."""
