"""Autoregressive networks, and the flow steps that are built from them."""
