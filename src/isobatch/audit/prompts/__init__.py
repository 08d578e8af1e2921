"""How far an instruction in one item of a prompt steers the other answers, and detecting it."""
