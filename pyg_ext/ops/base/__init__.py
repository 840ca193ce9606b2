"""What every operation is made of: its checks, its graph, and its place in autograd and in `torch.compile`."""
