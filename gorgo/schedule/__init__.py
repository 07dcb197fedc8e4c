"""Scheduling: how each kernel is partitioned into tasks and tiled, for a CPU or a GPU."""
