"""Speech corpora, lexicons and language models."""
