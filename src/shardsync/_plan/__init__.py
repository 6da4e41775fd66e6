"""What is sent where, in which dtype, and divided by what. Nothing here moves a gradient."""
