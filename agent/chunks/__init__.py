"""The chunk store: the one place where stored bytes are asked for, wherever they lie.

    acquire ─► pinned memory ─► disk ─► peers ─► storage
               └ a MemoryTier   └──── Tiers ────┘

pieces.py        the tables of what is wanted, and of what a tier is asked to read
store.py         `ChunkStore.acquire`, which gives addresses and transfers
ring.py          the memory that is read ahead into
tiers.py         what a tier must do; and storage, the last of them
chain.py         reads through the tiers in their order
memory_cache.py  the pinned cache of one rank
"""
