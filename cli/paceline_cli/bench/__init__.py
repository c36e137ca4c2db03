"""`paceline bench`. `comparison` measures and prints nothing, so that scripts can use it."""
