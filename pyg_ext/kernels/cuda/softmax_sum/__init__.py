"""The hand-written softmax-and-sum of attention."""
