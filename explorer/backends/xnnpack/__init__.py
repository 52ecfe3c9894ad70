"""XNNPACK."""
