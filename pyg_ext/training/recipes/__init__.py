"""What to train and how: the `Recipe`, and the named ones."""
