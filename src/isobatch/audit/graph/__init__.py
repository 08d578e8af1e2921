"""Proving that no row of an ONNX graph reaches another, after Küchler et al. (SaTML 2026)."""
