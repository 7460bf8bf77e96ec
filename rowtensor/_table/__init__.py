"""A table: the store of its rows, the step that updates them, and the steps that they are owed."""
