"""Holds a user's module while it trains, and lets the user read and edit its weights."""
