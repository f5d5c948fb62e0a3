import os

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # as the command line does, before torch loads
