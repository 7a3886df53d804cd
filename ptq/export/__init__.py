"""Exporters. Each refuses what it cannot represent, and checks its output before keeping it."""
