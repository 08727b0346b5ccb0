"""A TDNN-LSTM-CTC speech recogniser, in place of icefall's."""
