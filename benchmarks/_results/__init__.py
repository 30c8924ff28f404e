"""Rows of results: on the screen, in files and in reports."""
