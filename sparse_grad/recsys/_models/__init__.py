"""The models, and the training that they share."""
