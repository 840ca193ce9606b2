"""Makes a model that is already written fast: `accelerate`, and the report of what that did."""
