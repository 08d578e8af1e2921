"""Jobs on Ray Data. Only `connection` and `crew` need Ray, and they import it when they are used."""
