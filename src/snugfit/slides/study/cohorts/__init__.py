"""Opens and checks the slides of a sheet."""
