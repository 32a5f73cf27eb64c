"""Checkpoints that load on any rank count and placement. docs/checkpoints.md describes them."""

from ep.nn.checkpoint.model_loading import load_safetensors
from ep.nn.checkpoint.model_saving import save_safetensors
from ep.nn.checkpoint.optimizer_state import OptimizerState
from ep.nn.checkpoint.state_loading import load_state
from ep.nn.checkpoint.state_saving import save_state

__all__ = ["OptimizerState", "load_safetensors", "load_state", "save_safetensors", "save_state"]
