"""The passes that turn a schedule and a placement into a checked program."""
