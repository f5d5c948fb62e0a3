"""Models that read images: their processor, and their vision tower as a part of the chain."""
