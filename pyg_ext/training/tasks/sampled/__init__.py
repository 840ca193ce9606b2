"""Node classification on sampled neighbourhoods, by one process or by several, with exact evaluation."""
