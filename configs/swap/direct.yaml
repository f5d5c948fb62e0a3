# As prefetch, but untied embeddings are read in place from host memory.
name: direct
