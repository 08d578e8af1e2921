"""Separating voices, after Nachmani, Adi and Wolf (2020). Sound is mono, at 8 kHz."""
