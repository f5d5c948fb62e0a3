# Measures the machine, and gives each layer the placement that makes the step fastest.
name: auto
