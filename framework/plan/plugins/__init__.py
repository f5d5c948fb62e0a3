"""Checks a user's own policy or schedule, and explains its mistakes."""
