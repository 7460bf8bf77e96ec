"""The commands of `sparse-grad`."""
