"""A small byte-level transformer whose feed-forward layers are ep.MoE."""

import torch
import torch.nn.functional as F
from torch import nn

import ep

VOCABULARY, CONTEXT = 256, 64
LAYERS, HIDDEN, HEADS = 2, 128, 4
EXPERTS, TOP_K, INTERMEDIATE = 8, 2, 128


class Block(nn.Module):
    def __init__(self, exchange: ep.Exchange, precision: str | None) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(HIDDEN)
        self.qkv = nn.Linear(HIDDEN, 3 * HIDDEN, bias=False)
        self.attention_out = nn.Linear(HIDDEN, HIDDEN, bias=False)
        self.moe_norm = nn.RMSNorm(HIDDEN)
        # Routed as DeepSeek-V3 is.
        router = ep.Router(
            exchange,
            score="sigmoid",
            selection_bias=True,
            balance_coefficient=0.01,
            balance_over="sequence",
            dtype=torch.float32,
        )
        self.moe = ep.MoE(
            exchange,
            INTERMEDIATE,
            router=router,
            shared=INTERMEDIATE,
            precision=precision,
            dtype=torch.float32,
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.moe(self.moe_norm(x))


class LanguageModel(nn.Module):
    """Bytes [sequences, CONTEXT] to logits. Weights are f32, whatever the exchange's dtype."""

    def __init__(self, exchange: ep.Exchange, precision: str | None = None) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, HIDDEN))
        # One exchange serves them all.
        self.blocks = nn.ModuleList(Block(exchange, precision) for _ in range(LAYERS))
        self.norm = nn.RMSNorm(HIDDEN)
        self.head = nn.Linear(HIDDEN, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens) + self.positions
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))
