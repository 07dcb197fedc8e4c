"""Code generation: renders loop nests as C."""
