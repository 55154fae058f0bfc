"""The model classes, one to a module, and the code that they share."""
