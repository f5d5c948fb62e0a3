# The schedule with the fastest forecast for this job and machine. The run's config.yaml records the choice.
name: auto
