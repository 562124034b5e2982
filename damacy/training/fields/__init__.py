"""Turns a sample's origin into the crops that fill each of its fields."""
