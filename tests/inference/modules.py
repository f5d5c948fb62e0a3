import torch
from torch import nn

WIDTH = 32
LAYER = WIDTH * WIDTH * 4 + 512


class Awkward(nn.Module):
    """Uses its weights in every way that a hook on their own module would miss."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, 20, bias=False)
        self.tied, self.table = nn.Embedding(20, WIDTH), nn.Embedding(20, WIDTH)
        self.tied.weight = self.head.weight
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(12))
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True), 2)
        self.recurrent = nn.LSTM(WIDTH, 8, batch_first=True)
        self.listed = nn.ParameterList(torch.randn(WIDTH, WIDTH).t() / 6 for _ in range(2))
        self.convolution = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
        self.norm, self.narrow = nn.BatchNorm2d(2), nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16)
        self.register_buffer("gapped", torch.randn(2 * WIDTH)[::2])
        self.register_buffer("empty", torch.zeros(0))
        self.eval()

    def forward(self, ids, order=(0, 1, 2, 3, 4, 5)):
        x = self.tied(ids) + self.table(ids) + self.gapped + self.empty.sum()
        kept = self.blocks[11].weight.t()
        for index in order:
            x = self.blocks[index](x).tanh()
        x = x @ kept
        del kept
        x = self.encoder(self.attention(x, x, x, need_weights=False)[0])
        x = x @ self.listed[1] @ self.listed[0]
        x = self.norm(self.convolution(x[None]))[0] + self.narrow(x.bfloat16())
        self.recurrent.flatten_parameters()
        return torch.cat([self.head(x), self.recurrent(x)[0]], -1)


def chain(depth=8):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(depth)))


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("in_place", torch.zeros(()))
        self.register_buffer("replaced", torch.zeros(()))

    def forward(self, x):
        self.in_place += 1
        self.replaced = self.replaced + 1
        return super().forward(x), self.weight[0]


class Stacking(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.rest = nn.ParameterList(torch.randn(WIDTH) for _ in range(8)), nn.Linear(8, 8)

    def forward(self, x):
        return self.rest(x @ torch.stack(list(self.rows)).t())
