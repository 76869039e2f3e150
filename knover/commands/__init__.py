"""One module for each job or tool, and the parts that several of them share."""
