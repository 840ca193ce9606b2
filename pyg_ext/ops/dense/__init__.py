"""Operations between the graph layers."""
