"""Encode a utility formula and `ChoiceData` as a `DesignMatrix`."""
