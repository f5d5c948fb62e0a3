# Each rank holds one run of layers. All micro-batches go forward, then all go back.
name: gpipe
