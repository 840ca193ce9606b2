"""The sets of the Open Graph Benchmark (Hu et al. 2020), in their publisher's layout."""
