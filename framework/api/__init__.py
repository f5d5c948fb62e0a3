"""What stands between a user's module, batches and process, and the engine."""
