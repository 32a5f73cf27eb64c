"""Runs the experts of megatron-core's MoE layers on ep."""

from ep.compat.megatron.spec import with_ep

__all__ = ["with_ep"]
