"""The built-in sampler: a scheduler with no tensors, and a model runner on a paged KV cache."""
