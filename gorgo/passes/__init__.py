"""Graph passes that restructure loops, calls and effects. `gorgo.pipeline` gives their order."""
