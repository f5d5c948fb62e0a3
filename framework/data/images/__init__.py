"""Images in rows: from a row's paths or bytes to the tensors of a micro-batch.

1. `chat/images.py` finds a chat's images and their places, and the chat template writes a token at each.
2. `expansion` checks each image with `files`, and replaces its token by those that the model's processor gives it.
3. The cache keeps the row's tokens, and where its images are. It keeps no pixels.
4. `inputs` decodes and processes the images of each step, while the step before it runs.
"""
