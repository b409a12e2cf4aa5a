"""One module for each family of operators, and the plumbing that they share."""
