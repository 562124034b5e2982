"""A group of ranks whose caches act as one. docs/distributed.md describes it.

session.py      one rank's part in a group; it holds the rest
membership.py   who is there, kept in a store (etcd) under leases
exchange.py     questions, answers and reads over a link (UCX), with deadlines
fetching.py     asks each range's owner, and storage for what they do not give
serving.py      answers peers, from owned_chunks.py (the cache) and exports.py (node-local files)
"""
