"""Extending gorgo."""

from gorgo.extend.c_entry import CFunction, c_function

__all__ = ["c_function", "CFunction"]
