"""Read a table and validate it as `ChoiceData`."""
