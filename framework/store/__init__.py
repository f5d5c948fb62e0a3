"""Where weights and optimizer state live: flat buffers, in pinned host memory unless they are resident."""
