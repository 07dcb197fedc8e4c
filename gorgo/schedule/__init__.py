"""How each kernel is cut into tasks and blocks, for a processor or a GPU."""
