"""Plans a step: pure functions from a model's sizes and a memory budget to each rank's program.

Nothing here touches a tensor or a file. Start at `planner.py`, which runs the passes in order.
"""
