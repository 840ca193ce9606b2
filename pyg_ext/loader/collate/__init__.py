"""Joins graphs into PyG's batches: `schema` reads what they hold, `packed` or `listed` concatenates each attribute,
and `assembly` makes the `Batch`."""
