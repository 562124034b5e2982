"""The stores: each says in its own way where the bytes of a key lie."""
