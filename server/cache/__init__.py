"""The bookkeeping of the KV cache. It holds block ids, and never tensors.

- kv_cache: KVCache
- block_pool: BlockPool
- hashing: HashedTokens, Scope
- transfers: Transfers
- occupancy: Occupancy
"""
