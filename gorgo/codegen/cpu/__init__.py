"""Loop nests to C text for a processor."""
