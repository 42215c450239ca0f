"""The kinds of layer: a class for each, in plain torch, which the kernels are checked against."""
