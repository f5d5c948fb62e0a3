"""Sends a run's figures beyond its folder: to Weights & Biases, to MLflow, and to the user's callbacks."""
