"""A faster LSTM for x86 processors, compiled where it is used."""
