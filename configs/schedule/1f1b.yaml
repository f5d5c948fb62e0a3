# Each rank holds one run of layers, and alternates forward and backward passes, so it saves few inputs at a time.
name: 1f1b
