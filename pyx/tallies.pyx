"""Gives Python the `Reduction` of tallies.pxd, whose functions are all inline."""
