"""`headrace doctor` under torchrun: tests the ranks together, and writes a report for a bug.

`run.py` orders the parts, and `child.py` runs each in processes that can be lost. `links.py` times the links, and
`toy.py` trains a small model. `report.py` puts what they find (`findings.py`) into words, less what `privacy.py` hides.
"""
