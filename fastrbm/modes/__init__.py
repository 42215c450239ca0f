"""Samples, conditional means and log Z that weigh rightly the modes that chains cannot cross.

`search` starts chains in all the modes that it can find, and `grouping` tells those apart. In
`annealing`, each mode gets chains of its own, and in `pool` and `sums` hidden states do. `cache`
keeps what a search found. docs/modes.md describes the method.
"""
