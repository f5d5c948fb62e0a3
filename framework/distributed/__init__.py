"""The ranks, the links between them, the machine that they run on, and the watchdog."""
