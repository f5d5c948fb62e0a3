# Falls in a straight line after the warm-up.
name: linear
