"""`convert_checkpoint`: from the files of one model to those of another."""
