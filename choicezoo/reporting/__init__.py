"""Write a self-contained HTML report on fitted models, for readers who do not use Python."""
