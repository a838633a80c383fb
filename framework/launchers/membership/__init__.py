"""Nodes that come and go in an elastic job."""
