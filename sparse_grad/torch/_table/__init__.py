"""A table under the engine: the guarded Parameter, and the one owner of its state."""
