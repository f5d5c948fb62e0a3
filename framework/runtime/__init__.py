"""Runs programs: lanes, slots, transfers, and messages between ranks."""
