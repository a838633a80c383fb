# An LSTM, from scratch
_target_: framework.models.LSTMEncoder
