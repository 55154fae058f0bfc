"""What the parameters of a model are: their descriptions, distributions and transforms."""
