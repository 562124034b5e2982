"""A group of ranks whose caches act as one. docs/distributed.md describes it.

session.py      one rank's part in a group; it holds the rest
node/           the cache that the ranks of a node share, and how they meet
node_tier.py    that cache, as the memory tier of a chunk store
peers.py        the ties to other nodes, which are the following
membership.py   who is there, kept in a store (etcd) under leases
exchange.py     questions, answers and reads over a link (UCX), with deadlines
landing.py      the memory that those reads fill
peer_tier.py    asks the node that owns a piece, as a tier of a chunk store
serving.py      answers peers, from owned_chunks.py (the cache) and exports.py (node-local files)
"""
