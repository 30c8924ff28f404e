"""Quantised weights: their formats, packed layouts, and conversions."""
