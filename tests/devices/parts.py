"""Models that stand in for what CUDA does."""

import torch
from torch import nn


class FlattensLikeCuDNN(nn.LSTM):
    """On CUDA, torch moves the weights into one buffer whenever it sees new ones, and only rebinds their storage."""

    def flatten_parameters(self):
        with torch.no_grad():
            for weight in self._flat_weights:
                if type(weight) is nn.Parameter:
                    weight.set_(weight.clone())


class Recurrent(nn.Module):
    def __init__(self, like_cudnn: bool = False, dropout: float = 0.0):
        super().__init__()
        kind = FlattensLikeCuDNN if like_cudnn else nn.LSTM
        self.lstm, self.head = kind(8, 16, 2, batch_first=True, dropout=dropout), nn.Linear(16, 10)

    def forward(self, batch):
        return self.head(self.lstm(batch["image"][:, 0])[0][:, -1])


class TooLarge(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)

    def forward(self, batch):
        return torch.empty(2**60, dtype=torch.uint8, device=batch["image"].device)


class SeesTF32:
    seen = None

    def after_update(self, run):
        SeesTF32.seen = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
