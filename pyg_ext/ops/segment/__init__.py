"""Operations over segments: groups, and ragged or padded sequences."""
