"""NIXL itself: finding its libraries, starting its plugins, and calling its C API."""
