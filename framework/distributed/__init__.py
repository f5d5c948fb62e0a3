"""Connects the ranks of a job, carries their messages, and ends them all when one fails.

`world.py` is this rank's view of the job, and `links.py` moves tensors during a step. `watchdog.py` notices a rank
that has failed, died or stalled. `machine.py` shares out the cores and reads the limits on memory,
and `gpus.py` gives out the GPUs.
"""
