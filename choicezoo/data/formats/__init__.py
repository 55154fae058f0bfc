"""Convert each table layout (long, wide, binary choices) to the long form of `ChoiceData`."""
