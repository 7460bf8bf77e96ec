"""Layers whose rows are found by key. They run on the CPU only, and so may use its back end directly."""
