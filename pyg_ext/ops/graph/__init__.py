"""Operations over the edges of a graph."""
