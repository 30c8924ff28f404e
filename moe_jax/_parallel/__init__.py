"""Spreading the layer over a mesh."""
