"""Runs the routed experts of vLLM's MoE layers on ep. Only `layers` imports vLLM."""
