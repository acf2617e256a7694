"""Checks cattn and its peers against fp64, then races them. See README.md in this folder."""
