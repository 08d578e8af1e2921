"""What a job keeps on disk, so that every row gets exactly one outcome."""
