# Layers are dealt out to the ranks in turn, and all micro-batches cross one before the next.
name: looped
