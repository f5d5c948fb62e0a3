"""The tokenizer and its files, and the tokens that are added, untrained, or end a reply."""
