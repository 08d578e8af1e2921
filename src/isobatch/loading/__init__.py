"""From a checkpoint and the options to a finished `Engine`."""
