"""The kinds of problem that the loop trains, and what they share."""
