# Weights and optimizer state stay on the GPU.
name: resident
