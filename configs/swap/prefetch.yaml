# Later stages load while this one computes.
name: prefetch
