# With model=tiny, the job of a launch that names neither a model nor data. It needs no network.
data:
  train: builtin:pydoc
  seq_len: 64
train:
  compile: false
optimizer:
  lr: 3.0e-3
