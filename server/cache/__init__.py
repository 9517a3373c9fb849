"""The bookkeeping of the KV cache. It holds block numbers, never tensors."""
