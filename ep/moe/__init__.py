"""The MoE layer and its router as ops, with their backward passes."""
