"""Tables that grow, and whose rows are found by key."""
