# As looped, but the pipeline's bubbles are filled with the embedding's passes and with some of the weights' gradients.
name: zero_bubble
