"""KV cache offloading: the tiers below the device, in host memory and on disk.

- tier: Tier, HostTier
- disk: DiskTier
- restore: Restore
- directory: CacheDirectory
- identity: identify
"""
