"""Several of a table's rows in one prompt, after BatchPrompt (Lin et al., ICLR 2024)."""
