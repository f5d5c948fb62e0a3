# A sequence classifier.
name: classify
