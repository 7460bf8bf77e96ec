"""Lookups, bags and segment reductions, each with a plan for its gradient."""
