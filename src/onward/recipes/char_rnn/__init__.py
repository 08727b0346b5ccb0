"""A character-level language model, in place of torch-rnn."""
