"""Work in several processes: jobs on Ray Data, and experts over ranks. Ray is imported only when used."""
