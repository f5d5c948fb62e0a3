# Falls along half a cosine after the warm-up.
name: cosine
