"""Starts a job: `python launch.py key=value ...`, or the same under torchrun."""

from framework.cli import main

if __name__ == "__main__":
    main()
