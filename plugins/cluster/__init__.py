"""What joins ranks: etcd to find them, UCX to link them, and the node:// backend."""
