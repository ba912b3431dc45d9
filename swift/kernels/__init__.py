"""Tensors in, tensors out. The modules that import Triton are imported only once a start-up check selects them."""
