"""gorgo's C runtime, and the toolchain that turns C text into callable code.

Nothing here knows about graphs. The package imports none of its modules, so a program that
never runs native code does not pay for them.
"""
