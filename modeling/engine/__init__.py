"""Runs a layer's `forward`: picks kernels or modules, checks the kernels, records decode steps."""
