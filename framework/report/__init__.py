"""What a run tells its user: its plan, progress, metrics, traces and closing summary."""
