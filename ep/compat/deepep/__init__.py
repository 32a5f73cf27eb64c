"""The drop-in `deep_ep`: DeepEP's buffers as a layer over `Exchange`.

R ranks, T tokens on this rank, M the most tokens on any rank, H hidden, K top-k, E experts, L
experts on this rank. The names and the order of public arguments are DeepEP's.
"""
