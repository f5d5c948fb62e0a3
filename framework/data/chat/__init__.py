"""Renders a chat with the model's own chat template, and finds the assistant's replies in the text.

A template is arbitrary Jinja code that does not mark replies, so these modules learn about it by rendering samples.
Sample texts start with Q, as in "Qreply", so that they can be found among the template's own words.

1. `messages` brings a row of any shape into one form, with the help of `parts`, `calls` and `switches`.
   Before that, `sides` splits a preference row in two.
2. `fitting` rewrites whatever the template cannot render, and `template` renders the result.
3. `passages` finds each message in the text, and `endings` finds the tokens that end a turn.
4. `renderer` drives steps 2 and 3, and returns the spans of characters to learn.
"""
