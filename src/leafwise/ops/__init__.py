"""The compiled implementations of the functions in `api`, with one package for each family."""
