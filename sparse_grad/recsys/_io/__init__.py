"""Files to tables: where the data starts, and how its fields are separated."""
