"""icefall's TDNN-LSTM. Padding reaches neither an utterance's scores nor the batch norms."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

from onward.recipes.asr.audio import BINS
from onward.recipes.asr.loss import mirrored
from onward.recipes.asr.options import Settings

SUBSAMPLING = 3


def output_frames(frames: int) -> int:
    return -(-frames // SUBSAMPLING)


class _Frames:
    """Moves between time × utterance × channel and the list of real frames."""

    def __init__(self, lengths: torch.Tensor, device: torch.device) -> None:
        real = torch.arange(int(lengths.max()))[:, None] < lengths
        self.shape, self._places = real.shape, real.flatten().nonzero()[:, 0].to(device)

    def listed(self, values: torch.Tensor) -> torch.Tensor:
        return values.flatten(0, 1).index_select(0, self._places)

    def padded(self, rows: torch.Tensor) -> torch.Tensor:
        zeros = rows.new_zeros(self.shape.numel(), rows.shape[1])
        return zeros.index_copy_(0, self._places, rows).view(*self.shape, -1)


def _convolved(layer: nn.Conv1d, values: torch.Tensor) -> torch.Tensor:
    """As a channels-last picture with time down and utterances across, which needs no transposing."""
    picture = values[None].permute(0, 3, 1, 2)
    result = F.conv2d(picture, layer.weight[..., None], layer.bias, (layer.stride[0], 1), (1, 0))
    return result[0].permute(1, 2, 0)


class TdnnLstm(nn.Module):
    def __init__(self, units: int, settings: Settings) -> None:
        super().__init__()
        self._settings, width, layers = settings, settings.width, range(settings.layers)
        self.tdnn = nn.Sequential()
        for inputs, stride in ((BINS, 1), (width, 1), (width, SUBSAMPLING)):
            self.tdnn.extend([nn.Conv1d(inputs, width, 3, stride, 1), nn.ReLU(), nn.BatchNorm1d(width, affine=False)])
        back = width // 2 if settings.bidirectional else 0
        self.lstms = nn.ModuleList(nn.LSTM(width, width - back) for _ in layers)
        self.reverse_lstms = nn.ModuleList(nn.LSTM(width, back) for _ in layers if back)
        self.lstm_bnorms = nn.ModuleList(nn.BatchNorm1d(width, affine=False) for _ in layers)
        self.linear = nn.Linear(width, units)

    def forward(self, features: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Features are time × utterance × bin, padded with zeros. The lengths stay on the CPU."""
        frames, values = _Frames(lengths, features.device), features
        if self._settings.normalise:
            loudness = features.sum((0, 2)) / (lengths.to(features.device) * BINS)
            values = frames.padded(frames.listed(features - loudness[:, None]) / 4)
        layers = list(self.tdnn)
        for convolution, norm in zip(layers[::3], layers[2::3], strict=True):
            assert isinstance(convolution, nn.Conv1d)
            if convolution.stride[0] > 1:
                lengths = -(-lengths // SUBSAMPLING)
                frames = _Frames(lengths, features.device)
            rows = norm(frames.listed(_convolved(convolution, values)).relu())
            values = frames.padded(rows)
        for number, (lstm, norm) in enumerate(zip(self.lstms, self.lstm_bnorms, strict=True)):
            outputs = lstm(values)[0]
            if self.reverse_lstms:
                backwards = self.reverse_lstms[number](mirrored(values, lengths))[0]
                outputs = torch.cat([outputs, mirrored(backwards, lengths)], 2)
            rows = rows + F.dropout(norm(frames.listed(outputs)), self._settings.dropout, self.training)
            values = frames.padded(rows)
        return self.linear(values).log_softmax(2), lengths
