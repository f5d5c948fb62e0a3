"""What a run tells its user: progress, metrics.jsonl and TensorBoard."""
