"""A faster LSTM for x86 processors, compiled where it is used.

It takes a fifth off a step of char-rnn (benchmarks/tricks.py), and runs that began with it need its bits to resume.
"""
