"""One module for each value of `data_format`."""
